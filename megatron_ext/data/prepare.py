"""`prepare` turns files of text or of records into a corpus."""

from __future__ import annotations

import heapq
import os
import random
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.documents import SPLITS, has_records, read_documents
from megatron_ext.data.inputs import find_files
from megatron_ext.data.writer import check_output, corpus_output, write_corpus
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.sentence_piece import check_vocab_size, short_parts, train_tokenizer
from megatron_ext.util.errors import UsageError

_PART_OVERHEAD = 32  # characters charged for each part, so that tiny documents cannot fill memory
_LOG_SECONDS = 30


@dataclass(frozen=True)
class Prepared:
    corpus: Corpus
    files: list[Path]
    ignored_files: dict[Path, str]  # with what each is
    empty_documents: int


class Format(Protocol):
    """A format reads and encodes what the files hold: running text, or one of `pair_files`."""

    def read(self, file: Path, advance: Callable[[int], object]) -> Iterator[Any]:
        """Yield a file's documents or records, with None for one that has nothing to learn."""

    def texts(self, items: Iterable[Any]) -> Iterable[str]:
        """Give the text to train a tokenizer on."""

    def write(self, items: Iterable[Any], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        """Encode the items, and write the corpus."""


@dataclass(frozen=True)
class Text:
    """This format reads running text."""

    split: str
    json_key: str
    start_token: bool

    def read(self, file: Path, advance: Callable[[int], object]) -> Iterator[str | None]:
        texts = read_documents(file, self.split, self.json_key, advance)
        return (text if text and not text.isspace() else None for text in texts)

    def texts(self, items: Iterable[str]) -> Iterable[str]:
        return items

    def write(self, items: Iterable[str], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        # Where the end token is also the start token, the document before supplies it.
        start = [each for each in tokenizer.frame()[0] if each != tokenizer.eod_id]
        return write_corpus(items, tokenizer, to, workers, start if self.start_token else ())


def prepare(
    inputs: Sequence[str | Path],
    output: Path,
    *,
    tokenizer: Tokenizer | None = None,
    vocab_size: int = 32_000,
    sample_size: int = 10_000_000,
    split: str = "file",
    json_key: str = "text",
    start_token: bool = True,
    pairs: Format | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Prepared:
    """Tokenize files into a corpus. Without a `tokenizer`, first train one on a sample of them."""
    if workers is None:
        workers = len(os.sched_getaffinity(0))  # Slurm gives a job only some of the cores
    _check_options(vocab_size, sample_size, split, workers)
    files, ignored = find_files(inputs)
    if not (pairs or json_key == "text" or any(has_records(x, json_key) for x in files)):
        raise UsageError(
            f"--json-key {json_key} cannot apply, since {files[0]} is read as plain text: drop it, "
            "or give the file the extension of its format, such as .csv or .jsonl"
        )
    content, empty, kept = pairs or Text(split, json_key, start_token), 0, 0

    def items(task: str) -> Generator[Any]:
        nonlocal empty, kept
        empty = kept = 0
        with _progress_bar(task, files, progress) as bar:
            for file in files:
                for item in content.read(file, bar.update):
                    empty += item is None
                    if item is not None:
                        kept += 1
                        yield item

    with corpus_output(output, wait=False):
        check_output(output, tokenizer)
        if tokenizer is None:
            with closing(items("Sampling")) as first_pass:
                sample = draw_sample(content.texts(first_pass), sample_size)
            tokenizer = train_tokenizer(sample, vocab_size)
        with closing(items("Encoding")) as second_pass:
            corpus = content.write(second_pass, tokenizer, output, workers)
    if corpus.kind == "text":  # text may also have no token
        empty += kept - corpus.documents
    return Prepared(corpus, files, ignored, empty)


def draw_sample(texts: Iterable[str], characters: int) -> list[str]:
    """Sample evenly from all of `texts`: each part gets a random rank, and the highest stay."""
    ranks = random.Random(0)
    kept: list[tuple[float, str]] = []
    size, lowest = 0, -1.0
    for text in texts:
        for part in short_parts(text):
            if (rank := ranks.random()) > lowest:
                heapq.heappush(kept, (rank, part))
                size += len(part) + _PART_OVERHEAD
            while size > characters and len(kept) > 1:
                lowest, dropped = heapq.heappop(kept)
                size -= len(dropped) + _PART_OVERHEAD
    return [part for _, part in kept]


def _check_options(vocab_size: int, sample_size: int, split: str, workers: int) -> None:
    check_vocab_size(vocab_size)
    if split not in SPLITS:
        raise UsageError(f"--split must be one of {', '.join(SPLITS)}, not {split!r}")
    for flag, value in (("--workers", workers), ("--sample-size", sample_size)):
        if value < 1:
            raise UsageError(f"{flag} must be at least 1, not {value}")


def _progress_bar(task: str, files: list[Path], shown: bool) -> tqdm:
    """Make a bar over the bytes read. In a log file, it appears only now and then."""
    pause = 0 if sys.stderr.isatty() else _LOG_SECONDS
    return tqdm(
        desc=task,
        total=sum(file.stat().st_size for file in files),
        unit="B",
        unit_scale=True,
        delay=pause,
        mininterval=pause or 0.1,
        maxinterval=_LOG_SECONDS,
        disable=not shown,
    )
