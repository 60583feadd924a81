import os
import random
from unittest import mock

import pytest
import torch

from megatron_ext import cli

# Triton chooses between its compiler and its interpreter as it is imported.
INTERPRETING = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
with mock.patch.dict(os.environ, INTERPRETING):
    import megatron_ext.ops.triton_kernels  # noqa: F401


@pytest.fixture
def with_triton():
    """On the GPU, or else in the interpreter."""
    with mock.patch.dict(os.environ, INTERPRETING):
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
    words = ["the", "a", "cat", "dog", "sees", "follows", "red", "old", "river", "stone", "and"]
    lines = (" ".join(draw.choices(words, k=draw.randint(1, 18))) for _ in range(documents))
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
