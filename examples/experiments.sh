#!/bin/bash
# The experiments of docs/results.md, on Debian's python3.11-doc and wordnet-base.
# Usage: examples/experiments.sh [pairs] [adapt] [blocks] [architectures] [drafts] [draft_flags]
set -euo pipefail

pairs() {
    [ -d models/smol ] || sagpt import HuggingFaceTB/SmolLM2-135M-Instruct --output models/smol
    python "$(dirname "$0")/definition_pairs.py" /usr/share/wordnet/data.noun data/nouns
    for part in train held-out; do
        sagpt prepare "data/nouns/$part.jsonl" --tokenizer models/smol --output "data/nouns-$part"
    done
    for run in qa "qa-lora --lora-rank 16"; do
        python -m megatron_ext.pretrain --pretrained-checkpoint models/smol \
            --corpus data/nouns-train --run-dir runs/$run
    done
    sagpt eval models/smol runs/qa runs/qa-lora --corpus data/nouns-held-out
}

adapt() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$')
    [ -d models/distilgpt2 ] || sagpt import distilbert/distilgpt2 --output models/distilgpt2
    sagpt prepare "$TEXT/library" --tokenizer models/distilgpt2 --output data/library
    sagpt prepare "$TEXT/faq" --tokenizer models/distilgpt2 --output data/faq
    for prefix in uniform none; do
        python -m megatron_ext.pretrain --pretrained-checkpoint models/distilgpt2 \
            --corpus data/library --run-dir "runs/prefix-$prefix" --prefix-length "$prefix" \
            --seq-length 128 --global-batch-size 4 --train-iters 60 --lr 1e-4 \
            --lr-warmup-iters 6 --eval-iters 0 --no-save-optim
    done
    for model in models/distilgpt2 runs/prefix-uniform runs/prefix-none; do
        sagpt eval "$model" --corpus data/faq --seq-length 128 --max-tokens 4097
    done
}

blocks() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$')
    sagpt prepare "$TEXT/library" --vocab-size 1024 --output data/small
    for size in 1 2 4; do
        python -m megatron_ext.pretrain --corpus data/small --run-dir "runs/block-$size" \
            --prefix-from 0 --block-size "$size" --train-iters 200 --lr 3e-3 --init-method-std 0.06
    done
}

architectures() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$')
    sagpt prepare "$TEXT/library" --vocab-size 1024 --output data/words
    sagpt prepare "$TEXT/faq" --tokenizer data/words --output data/words-faq
    local -A flags=(
        [causal]="--prefix-length none"
        [prefix]="--prefix-from 0"
        [encoder-decoder]="--prefix-from 0 --architecture encoder-decoder --encoder-num-layers 4 --decoder-num-layers 3"
    )
    for name in causal prefix encoder-decoder; do
        python -m megatron_ext.pretrain --corpus data/words --run-dir "runs/$name" ${flags[$name]} \
            --train-iters 300 --lr 3e-3 --init-method-std 0.06 --position-embedding-type rope \
            --eval-iters 0
    done
    sagpt eval runs/{prefix,causal,encoder-decoder} --corpus data/words-faq --max-tokens 65537
}

drafts() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$') SCRIPTS=$(dirname "$0")/../scripts
    [ -d models/smol ] || sagpt import HuggingFaceTB/SmolLM2-135M-Instruct --output models/smol
    python "$SCRIPTS/draft_questions.py" /usr/share/wordnet/data.noun "$TEXT/faq" data/questions
    python "$(dirname "$0")/own_answers.py" models/smol data/questions/train.txt data/own-answers.jsonl
    sagpt prepare data/own-answers.jsonl --tokenizer models/smol --output data/own-answers
    python -m megatron_ext.pretrain --pretrained-checkpoint models/smol --corpus data/own-answers \
        --run-dir runs/drafts --draft-tokens 2 --draft-adapter-rank 32 --draft-anchors 192 \
        --seq-length 288 --global-batch-size 2 --epochs 1.5 --lr 2e-3 \
        --lr-warmup-iters 20 --weight-decay 0 --bf16 --eval-iters 0
    sagpt eval models/smol runs/drafts --seq-length 288
    for questions in data/questions/{like-training,python-faq}.txt; do
        sagpt bench generate runs/drafts --input "$questions" --max-new-tokens 64
    done
}

draft_flags() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$')
    sagpt prepare "$TEXT/library" --vocab-size 1024 --output data/words
    sagpt prepare "$TEXT/faq" --tokenizer data/words --output data/words-faq
    local adapter="--pretrained-checkpoint runs/none --draft-adapter-rank 8 --train-iters 150 --lr 1e-2"
    local runs=(
        "none --draft-tokens 0"
        "weight-0.1 --draft-weight 0.1"
        "default"
        "weight-1 --draft-weight 1"
        "anchors-8 --draft-anchors 8"
        "anchors-48 --draft-anchors 48"
        "model-labels --draft-labels model"
        "adapter-text $adapter --draft-labels text"
        "adapter-model $adapter --draft-labels model"
    )
    for run in "${runs[@]}"; do
        python -m megatron_ext.pretrain --corpus data/words --draft-tokens 2 --train-iters 400 \
            --global-batch-size 8 --lr 3e-3 --init-method-std 0.06 --position-embedding-type rope \
            --eval-iters 0 $([[ $run == adapter* ]] || echo --prefix-from 0) --run-dir runs/$run
    done
    runs=("${runs[@]%% *}")
    sagpt eval "${runs[@]/#/runs/}" --corpus data/words-faq --max-tokens 32769
}

for experiment in "$@"; do "$experiment"; done
