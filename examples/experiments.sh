#!/bin/bash
# The experiments of docs/results.md, on Debian's python3.11-doc and wordnet-base.
# Usage: examples/experiments.sh [pairs] [adapt] [blocks] [architectures]
set -euo pipefail

pairs() {
    [ -d models/distilgpt2 ] || sagpt import distilbert/distilgpt2 --output models/distilgpt2
    python "$(dirname "$0")/definition_pairs.py" /usr/share/wordnet/data.noun data/nouns
    for part in train held-out; do
        sagpt prepare "data/nouns/$part.jsonl" --prompt-key prompt --answer-key answer \
            --tokenizer models/distilgpt2 --output "data/nouns-$part"
    done
    for prefix in prompt none; do
        python -m megatron_ext.pretrain --pretrained-checkpoint models/distilgpt2 \
            --corpus data/nouns-train --split 100 --run-dir "runs/pairs-$prefix" \
            --prefix-length "$prefix" --seq-length 128 --global-batch-size 3 --epochs 1 --lr 1e-4 \
            --lr-warmup-iters 6 --eval-iters 0 --no-save-optim
    done
    sagpt eval models/distilgpt2 runs/pairs-prompt runs/pairs-none --corpus data/nouns-held-out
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
            --block-size "$size" --train-iters 200 --lr 3e-3 --init-method-std 0.06
    done
}

architectures() {
    TEXT=$(dpkg -L python3.11-doc | grep '/_sources$')
    sagpt prepare "$TEXT/library" --vocab-size 1024 --output data/words
    sagpt prepare "$TEXT/faq" --tokenizer data/words --output data/words-faq
    local -A flags=(
        [causal]="--prefix-length none"
        [prefix]=""
        [encoder-decoder]="--architecture encoder-decoder --encoder-num-layers 4 --decoder-num-layers 3"
    )
    for name in causal prefix encoder-decoder; do
        python -m megatron_ext.pretrain --corpus data/words --run-dir "runs/$name" ${flags[$name]} \
            --train-iters 300 --lr 3e-3 --init-method-std 0.06 --position-embedding-type rope \
            --eval-iters 0
    done
    sagpt eval runs/{prefix,causal,encoder-decoder} --corpus data/words-faq --max-tokens 65537
}

for experiment in "$@"; do "$experiment"; done
