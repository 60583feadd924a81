import contextlib
import gc
import json
import os
import random
from unittest import mock

import pytest
import torch
from rank import with_a_roomy_stack

from megatron_ext import cli

WORDS = ["the", "a", "cat", "dog", "sees", "follows", "red", "old", "river", "stone", "and"]

# Triton chooses between its compiler and its interpreter as it is imported.
INTERPRETING = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
with mock.patch.dict(os.environ, INTERPRETING):
    import megatron_ext.ops.flash.kernels  # noqa: F401
    from megatron_ext.ops.kernels import KERNELS, Workload
    from megatron_ext.simulation.interpreter import skip_unread_checks

skip_unread_checks()
with_a_roomy_stack(pytest.Function.runtest)


def pytest_sessionstart():
    """Let no thread pre-empt the one that woke it, here and in every process that a test starts.

    With more ranks than cores, gloo's thread would spin on a lock that the pre-empted one holds.
    """
    with contextlib.suppress(OSError):  # some sandboxes have only one policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the test files have imported


@pytest.fixture
def with_triton(request):
    """On the GPU, or else in the interpreter. Where that cannot run it, its cases are skipped."""
    work = Workload(torch.device("cpu" if INTERPRETING else "cuda"), torch.half, 64)
    case = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    with mock.patch.dict(os.environ, INTERPRETING):
        if "triton" in case.values() and (obstacle := KERNELS["triton"].obstacle(work)):
            pytest.skip(obstacle)
        yield


@pytest.fixture(
    params=[
        *("softmax", "tiled", "flex", "reference"),
        pytest.param("triton", marks=[pytest.mark.slow] * len(INTERPRETING)),
    ]
)
def kernel(request, with_triton):
    return request.param


def prepare_stories(folder, seed, documents=130):
    """Short documents, so that rows pack several and eight steps cross the end of an epoch."""
    draw = random.Random(seed)
    lines = (" ".join(draw.choices(WORDS, k=draw.randint(1, 18))) for _ in range(documents))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "stories.txt").write_text("\n".join(lines))
    flags = ["--output", str(folder / "corpus"), "--vocab-size", "300", "--split", "line"]
    assert cli.main(["prepare", str(folder / "stories.txt"), *flags, "--workers", "1"]) == 0
    return folder / "corpus"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return prepare_stories(tmp_path_factory.mktemp("stories"), seed=0)


@pytest.fixture(scope="session")
def other_corpus(tmp_path_factory):
    return prepare_stories(tmp_path_factory.mktemp("other"), seed=1)


def prepare_pairs(folder, corpus, count=150):
    """Pairs of many lengths, whose answer is the end of its prompt, backwards."""
    draw = random.Random(count)
    prompts = [draw.choices(WORDS, k=draw.randint(1, 7)) for _ in range(count)]
    records = [{"q": " ".join(each), "a": " ".join(["", *each[:-3:-1]])} for each in prompts]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = [
        "--prompt-key=q",
        "--answer-key=a",
        f"--tokenizer={corpus}",
        f"--output={folder}/pairs",
    ]
    assert cli.main(["prepare", str(folder / "pairs.jsonl"), *flags, "--workers", "1"]) == 0
    return folder / "pairs"


@pytest.fixture(scope="session")
def pairs(tmp_path_factory, corpus):
    return prepare_pairs(tmp_path_factory.mktemp("pairs"), corpus)


@pytest.fixture(scope="session")
def more_stories(tmp_path_factory, corpus, other_corpus):
    """Other text, under the tokenizer of `corpus`."""
    folder, text = tmp_path_factory.mktemp("more") / "more", other_corpus.parent / "stories.txt"
    flags = [f"--output={folder}", f"--tokenizer={corpus}", "--split=line", "--workers=1"]
    assert cli.main(["prepare", str(text), *flags]) == 0
    return folder
