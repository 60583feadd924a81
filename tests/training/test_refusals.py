"""Bad set-ups get one message, before the model is built."""

import shutil

import numpy as np
import pytest
from launching import refusal, start, train
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.resolving.micro_batch import check_precision
from megatron_ext.util.errors import UsageError


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (3, "TP 3", "must divide the 4 attention heads"),
        (1, "TP 3", "nearest valid: 2 or 4"),
        (1, "PP 4", "must divide the 6 layers; nearest valid: 3 or 6"),
        (3, "TP 2", "the world size 3 must be a multiple of TP 2 x PP 1; nearest valid: 2 or 4"),
        (2, "--micro-batch-size 4", "micro-batch 4 x DP 2; nearest valid: 8 or 16"),
        (2, "--trian-iters 3", "did you mean --train-iters?"),
        (1, "TP 0", "must be at least 1"),
        (1, "--vocab-size 100", "token ids beyond the vocabulary of 100"),
        (1, "--block-size 20", "use at most 16"),
        (1, "--prefix-length half", "uniform, none or a positive integer"),
        (2, "--seq-length 4096", "shorter than one sample of 4097 tokens"),
        (1, "--load /no/such/run", "there is no checkpoint in /no/such/run"),
        (1, "--mock-data", "--corpus and --mock-data both name the data"),
        (
            1,
            "--max-position-embeddings 8",
            "--seq-length 32 must not exceed --max-position-embeddings 8",
        ),
        (1, "--recompute-activations --recompute-method uniform", "Megatron refuses these flags"),
    ],
)
def test_bad_set_ups(tmp_path, corpus, ranks, flags, message):
    assert message in refusal(tmp_path, flags, corpus=corpus, ranks=ranks)
    log = tmp_path / "train.log"
    assert not log.exists() or "number of parameters" not in log.read_text()


def test_the_log_would_show_a_model_being_built(tmp_path, corpus):
    train(tmp_path, "--train-iters 1 --loss-on-targets-only", corpus=corpus)
    assert "number of parameters" in (tmp_path / "train.log").read_text()


def test_load_of_an_empty_folder_is_no_fresh_start(tmp_path, corpus):
    assert "there is no checkpoint" in refusal(tmp_path, f"--load {tmp_path}", corpus=corpus)


@pytest.mark.parametrize(
    "flags",
    [
        "--context-parallel-size 2 --engine deepspeed",
        "--window-size 8,0",
        "--mtp-num-layers 1",
        "--attention-backend flash",
        "--use-flash-attn",
        "--transformer-impl transformer_engine",
        "--num-experts 4",
        "--use-torch-fsdp2",
        "--enable-ft-package",
        "--dataloader-type cyclic",
        "--apply-layernorm-1p",
        "--no-accumulate-allreduce-grads-in-fp32 --bf16",
        "--no-accumulate-allreduce-grads-in-fp32 --fp16 --sharding full",
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        read_command_line(flags.split())


def test_a_refused_flag_may_be_given_its_default():
    assert read_command_line(["--expert-model-parallel-size=1"]).given.keys() == {
        "expert_model_parallel_size"
    }


def test_bf16_is_refused_on_v100_alone():
    check_precision(read_command_line(["--bf16"]), (8, 0))
    with pytest.raises(UsageError, match="sm_70: use --fp16"):
        check_precision(read_command_line(["--bf16"]), (7, 0))


def megatron_corpus(prefix, end=99, seed=0):
    """As Megatron's own tools write it: no tokenizer and no manifest."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    for document in np.random.default_rng(seed).integers(0, 90, (100, 20)):
        builder.add_document([*document, end], [21])
    builder.finalize(f"{prefix}.idx")
    return prefix


def test_megatrons_corpora_work_alone_and_blended(tmp_path):
    first, second = (megatron_corpus(tmp_path / name, seed=len(name)) for name in ("a", "bb"))
    flags = "--vocab-size 100 --reset-attention-mask"
    assert len(train(tmp_path / "one", f"{flags} --data-path {first}")) == 8
    assert len(train(tmp_path / "two", f"{flags} --data-path 3 {first} 1 {second}")) == 8
    assert "corpus is" in refusal(tmp_path / "two", f"{flags} --data-path 1 {first} 1 {second}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --tokenizer-model or --vocab-size"),
        ("--vocab-size 64", "holds the token id 99, beyond the vocabulary of 64"),
        ("--vocab-size 128 --reset-attention-mask", "do not end with the end-of-document id 127"),
        ("--vocab-size 100 --data-path /no/such", "/no/such.idx does not exist"),
    ],
)
def test_bad_megatron_corpora(tmp_path, flags, message):
    prefix = megatron_corpus(tmp_path / "data")
    assert message in refusal(tmp_path / "run", f"--data-path {prefix} {flags}")


def test_a_corpus_too_small_to_validate_says_so(tmp_path, corpus):
    corpus = shutil.copytree(corpus, tmp_path / "corpus")
    job = start(tmp_path, "--split 999,1,0 --train-iters 1", corpus=corpus)
    assert "warning: no validation" in job.wait().check().output
