"""A prepared corpus is a folder of Megatron's data files, checksums, a tokenizer and a manifest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from megatron_ext.data.checksums import CHECKSUM_FILE, Checksums
from megatron_ext.tokenizers import TOKENIZER_FILES
from megatron_ext.tokenizers.base import Frame
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

MANIFEST = "corpus.json"
TOKENS_FILE = "corpus.bin"
INDEX_FILE = "corpus.idx"
PROMPTS_FILE = "corpus.prompts"  # of pairs: each document's prompt length, as little-endian int32
FILES = (TOKENS_FILE, INDEX_FILE, PROMPTS_FILE, CHECKSUM_FILE, *TOKENIZER_FILES, MANIFEST)
_TEXT_VERSION = 2  # version 1 has no checksums
_VERSION = 3  # only for pairs, which an earlier release would take for running text
_FIX = "run `sagpt prepare` again"


@dataclass(frozen=True)
class Corpus:
    folder: Path
    vocab_size: int
    eod_id: int
    tokens: int  # counting the end token of each document
    documents: int
    fingerprint: str  # a hash of the tokens, the document lengths and the tokenizer
    kind: str = "text"  # or "pairs", or "chat" for pairs made by a chat template
    prompt_frame: Frame | None = None  # the tokens before and after each plain prompt or text

    @property
    def has_pairs(self) -> bool:
        return self.kind != "text"

    @property
    def prefix(self) -> str:
        """Return the path without `.bin` or `.idx`, as Megatron's `--data-path` takes it."""
        return str(self.folder / Path(TOKENS_FILE).stem)


def read_corpus(folder: Path) -> Corpus:
    """Open a corpus, and check that every file has its recorded size. No token is read."""
    folder = Path(folder)
    manifest = folder / MANIFEST
    if not folder.is_dir():
        if folder.stem == Path(TOKENS_FILE).stem and has_manifest(folder.parent):
            raise UsageError(f"{folder} is not a corpus folder: give {folder.parent}")
        if Path(f"{folder}.idx").is_file() or folder.suffix in (".bin", ".idx"):
            raise UsageError(
                f"{folder} is not a folder from `sagpt prepare`: train on a corpus that Megatron's "
                "tools made with --data-path"
            )
        if folder.is_file():
            raise UsageError(
                f"{folder} is a file, not a corpus folder: make one of it with "
                f"`sagpt prepare {folder} --output DIR`"
            )
        raise UsageError(
            f"there is no corpus folder {folder}: "
            "make one with `sagpt prepare INPUT... --output DIR`"
        )
    if not manifest.is_file():
        raise UsageError(
            f"{folder} is not a complete corpus, as it has no {MANIFEST}: make one with "
            "`sagpt prepare`, or give a corpus that Megatron's tools made to --data-path"
        )
    content = read_versioned(manifest, _VERSION)
    content = {"kind": "text", "prompt_frame": None} | content
    try:
        corpus = Corpus(folder, *(content[field.name] for field in fields(Corpus)[1:]))
        sizes = dict(content["file_sizes"])
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{manifest} is damaged ({error!r}): {_FIX}") from None
    for name, size in sizes.items():
        _check_size(folder / name, size)
    return corpus


def corpus_at(prefix: str) -> Corpus | None:
    """Open the prepared corpus that a data path names. Return None if other tools made it."""
    tokens = Path(f"{prefix}.bin")
    is_ours = tokens.name == TOKENS_FILE and has_manifest(tokens.parent)
    return read_corpus(tokens.parent) if is_ours else None


def corpus_names(prefixes: Sequence[str]) -> list[str]:
    """Name corpora by the shortest ends of their paths that tell them apart."""
    paths = [Path(os.path.abspath(prefix)) for prefix in prefixes]
    paths = [path.parent if path.name == Path(TOKENS_FILE).stem else path for path in paths]
    for length in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        names = [str(Path(*path.parts[-length:])) for path in paths]
        if len(set(names)) == len(set(paths)):
            return names
    return []


def read_checksums(folder: Path) -> Checksums | None:
    """Open the checksums of a corpus that `read_corpus` accepts. Version 1 has none."""
    sizes = read_versioned(folder / MANIFEST, _VERSION)["file_sizes"]
    return Checksums(folder, sizes) if CHECKSUM_FILE in sizes else None


def write_manifest(corpus: Corpus, files: list[Path]) -> None:
    content = asdict(corpus) | {"file_sizes": {file.name: file.stat().st_size for file in files}}
    del content["folder"]
    if not corpus.has_pairs:
        del content["kind"]
    if not corpus.prompt_frame:
        del content["prompt_frame"]
    version = _VERSION if corpus.has_pairs else _TEXT_VERSION
    write_versioned(corpus.folder / MANIFEST, version, content)


def has_manifest(folder: Path) -> bool:
    """Tell whether `corpus.json` is ours, and not some other file of that name."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    return b'"format_version"' in start and b'"fingerprint"' in start


def _check_size(file: Path, expected: int) -> None:
    if not file.is_file():
        raise UsageError(f"{file} is missing: copy the whole corpus folder, or {_FIX}")
    if (size := file.stat().st_size) != expected:
        raise UsageError(
            f"{file} has {size:,} bytes instead of {expected:,}, so it was truncated or "
            f"replaced: copy it again, or {_FIX}"
        )
