"""The built-in corpus needs no download: it is Python's own language reference and docstrings."""

from __future__ import annotations

import ast
import os
import random
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.data.corpus import MANIFEST, Corpus, read_corpus
from megatron_ext.data.writer import check_output, corpus_output, write_corpus
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.sentence_piece import train_tokenizer
from megatron_ext.util.errors import UsageError

_SKIPPED_FOLDERS = {
    *("test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"),
    "encodings",  # a hundred copies of one notice
    "lib2to3",
}
_MIN_DOCSTRING_LENGTH = 40
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def prepare_builtin(
    output: Path, vocab_size: int = 2048, tokenizer: Tokenizer | None = None
) -> Corpus:
    """Open the corpus in `output`, or make it. Several processes may call this at once."""
    if not (output / MANIFEST).exists():
        with corpus_output(output, wait=True):
            if not (output / MANIFEST).exists():
                check_output(output, None)
                texts = builtin_documents()
                tokenizer = tokenizer or train_tokenizer(texts, vocab_size)
                write_corpus(texts, tokenizer, output, workers=2)
    return read_corpus(output)


def builtin_documents() -> list[str]:
    """Collect the texts, shuffled because Megatron takes the validation set from the end."""
    texts = sorted({*_reference_sections(), *_library_docstrings()})
    random.Random(0).shuffle(texts)
    return texts


def _reference_sections() -> Iterator[str]:
    """Yield the language reference by section, since its topics repeat whole chapters."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError(
            "this Python lacks pydoc_data, which the built-in corpus is made from: "
            "give your own text to `sagpt prepare`"
        ) from None
    for topic in topics.values():
        # Two blank lines precede each heading, and the heading's underline varies with its depth.
        for section in topic.split("\n\n\n"):
            lines = [line for line in section.splitlines() if not line or line.strip("*=-~")]
            if text := "\n".join(lines).strip():
                yield text


def _library_docstrings() -> Iterator[str]:
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _SKIPPED_FOLDERS
        for name in names:
            if name.endswith(".py"):
                yield from _docstrings(_parse(Path(folder, name)))


def _parse(file: Path) -> ast.Module:
    with tokenize.open(file) as stream, warnings.catch_warnings(action="ignore"):
        source = stream.read()
        return ast.parse(source if '"""' in source else "", file)


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        text = ast.get_docstring(node) or ""
        # A few docstrings hold lone surrogates, which no tokenizer takes.
        if len(text) >= _MIN_DOCSTRING_LENGTH:
            yield text.encode(errors="backslashreplace").decode().strip()
        for child in node.body:
            yield from _docstrings(child)
