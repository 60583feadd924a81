"""This module encodes documents on threads, writes a corpus aside, and then moves it into place."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import constrained_batches

from megatron_ext.data.checksums import write_checksums
from megatron_ext.data.corpus import (
    FILES,
    MANIFEST,
    PROMPTS_FILE,
    Corpus,
    has_manifest,
    write_manifest,
)
from megatron_ext.data.indexed import Block, pack, token_dtype, write_indexed
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.base import Frame
from megatron_ext.tokenizers.sentence_piece import SENTENCEPIECE_FILE
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import flush_to_disk, locked, staged

STAGING = ".corpus.partial"
READY = ".corpus.ready"
_BATCH_CHARACTERS = 1 << 18
_BATCH_DOCUMENTS = 4096
_CHARACTERS_IN_FLIGHT = 1 << 27  # matters only where many workers meet huge documents


@contextlib.contextmanager
def corpus_output(folder: Path, *, wait: bool) -> Iterator[None]:
    """Lock `folder`, and clear up after an interrupted run, both on entering and on leaving."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file: the output must be a folder")
    with locked(folder, wait=wait, advice=", or choose another output") as warnings:
        if warnings:  # two writers would delete each other's files
            raise UsageError(f"{folder} is on a file system without locks: choose another output")
        _finish_or_discard(folder)
        try:
            yield
        finally:
            _finish_or_discard(folder)


def check_output(folder: Path, tokenizer: Tokenizer | None) -> None:
    """Refuse to overwrite anything but an earlier corpus, or `tokenizer` with itself."""
    if has_manifest(folder):
        return
    taken = [name for name in FILES if (folder / name).exists()]
    model = folder / SENTENCEPIECE_FILE
    if tokenizer and model.is_file() and model.read_bytes() == tokenizer.model:
        taken.remove(SENTENCEPIECE_FILE)
    if taken:
        raise UsageError(
            f"{folder} holds {', '.join(taken)}, but no corpus from `sagpt prepare`, so nothing "
            "was overwritten: move them away, or choose another output"
        )


def write_corpus(
    texts: Iterable[str],
    tokenizer: Tokenizer,
    folder: Path,
    workers: int,
    start: Sequence[int] = (),
) -> Corpus:
    """Write a corpus of text, inside `corpus_output`. Each document begins with `start`."""
    dtype = token_dtype(tokenizer.vocab_size)

    def encode(batch: Sequence[str]) -> Block:
        documents = tokenizer.encode_batch(batch)
        if start:
            documents = [np.insert(ids, 0, start) if len(ids) else ids for ids in documents]
        return pack(documents, tokenizer.eod_id, dtype)

    frame = [list(start), []] if start else None
    return write_blocks(encode_on_threads(texts, encode, workers), tokenizer, folder, "text", frame)


def write_blocks(
    blocks: Generator[Block],
    tokenizer: Tokenizer,
    folder: Path,
    kind: str,
    prompt_frame: Frame | None = None,
) -> Corpus:
    """Write encoded documents. An earlier corpus stays until the new one is on disk."""
    with staged(folder / READY, folder / STAGING) as staging, contextlib.closing(blocks):
        staging.mkdir()
        corpus = _write_staging(blocks, tokenizer, staging, kind, prompt_frame)
    _finish_or_discard(folder)
    return dataclasses.replace(corpus, folder=folder)


def _write_staging(
    blocks: Iterable[Block], tokenizer: Tokenizer, staging: Path, kind: str, frame: Frame | None
) -> Corpus:
    tokenizer.save(staging)
    token_hash = hashlib.sha256(tokenizer.model)
    length_hash = hashlib.sha256()
    tokens = documents = 0

    def tally(block: Block) -> Block:
        nonlocal tokens, documents
        token_hash.update(block.tokens.data)
        length_hash.update(block.lengths.data)
        tokens += len(block.tokens)
        documents += len(block.lengths)
        if block.prompt_lengths is not None:
            with open(staging / PROMPTS_FILE, "ab") as prompts:
                prompts.write(block.prompt_lengths.astype("<i4").tobytes())
        return block

    write_indexed(staging, map(tally, blocks), token_dtype(tokenizer.vocab_size))
    if not documents:
        raise UsageError("the input holds no text: every document is empty")
    token_hash.update(length_hash.digest())
    if kind != "text":
        token_hash.update((staging / PROMPTS_FILE).read_bytes())
    counts = (tokenizer.vocab_size, tokenizer.eod_id, tokens, documents)
    corpus = Corpus(staging, *counts, token_hash.hexdigest()[:32], kind, frame)
    write_checksums(staging)
    write_manifest(corpus, sorted(staging.iterdir()))
    return corpus


def _finish_or_discard(folder: Path) -> None:
    """Drop an unfinished corpus, or move a finished one into place, wherever a run stopped."""
    ready = folder / READY
    if (ready / MANIFEST).exists():
        # The manifest leaves first and arrives last, so a mix of old and new files never has one.
        (folder / MANIFEST).unlink(missing_ok=True)
        for stale in (SENTENCEPIECE_FILE, PROMPTS_FILE):  # the first would hide the new tokenizer
            if stale not in (ready / MANIFEST).read_text():
                (folder / stale).unlink(missing_ok=True)
        flush_to_disk(folder)
        for file in sorted(ready.iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)
        flush_to_disk(folder)
    for leftover in (ready, folder / STAGING):
        if leftover.exists():
            shutil.rmtree(leftover)


def encode_on_threads[Encoded](
    items: Iterable[Any],
    encode: Callable[[Sequence[Any]], Encoded],
    workers: int,
    characters: Callable[[Any], int] = len,
) -> Generator[Encoded]:
    """Encode on threads, in order, reading only as far ahead as keeps the workers busy."""
    limits = (_BATCH_CHARACTERS, _BATCH_DOCUMENTS)
    pending: deque[tuple[Future[Encoded], int]] = deque()
    in_flight = 0
    pool = ThreadPoolExecutor(workers)
    try:
        for batch in constrained_batches(items, *limits, get_len=characters, strict=False):
            size = sum(map(characters, batch))
            pending.append((pool.submit(encode, batch), size))
            in_flight += size
            while len(pending) > 2 * workers or in_flight > _CHARACTERS_IN_FLIGHT:
                oldest, size = pending.popleft()
                in_flight -= size
                yield oldest.result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
