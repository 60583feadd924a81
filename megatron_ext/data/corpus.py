"""A prepared corpus: a folder with Megatron's two data files, a tokenizer and `corpus.json`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from megatron_ext.tokenizers import TOKENIZER_FILES
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

MANIFEST = "corpus.json"
TOKENS_FILE = "corpus.bin"
INDEX_FILE = "corpus.idx"
FILES = (TOKENS_FILE, INDEX_FILE, *TOKENIZER_FILES, MANIFEST)
_VERSION = 1
_FIX = "run `sagpt prepare` again"


@dataclass(frozen=True)
class Corpus:
    folder: Path
    vocab_size: int
    eod_id: int
    tokens: int  # counting the end token of each document
    documents: int
    fingerprint: str  # a hash of the tokens, the document lengths and the tokenizer

    @property
    def prefix(self) -> str:
        """The path without `.bin` or `.idx`, as Megatron's `--data-path` takes it."""
        return str(self.folder / Path(TOKENS_FILE).stem)


def read_corpus(folder: Path) -> Corpus:
    """Open a corpus, and check that every file has its recorded size. No token is read."""
    folder = Path(folder)
    manifest = folder / MANIFEST
    if not folder.is_dir():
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
    try:
        corpus = Corpus(folder, *(content[field.name] for field in fields(Corpus)[1:]))
        sizes = dict(content["file_sizes"])
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{manifest} is damaged ({error!r}): {_FIX}") from None
    for name, size in sizes.items():
        _check_size(folder / name, size)
    return corpus


def write_manifest(corpus: Corpus, files: list[Path]) -> None:
    content = asdict(corpus) | {"file_sizes": {file.name: file.stat().st_size for file in files}}
    del content["folder"]
    write_versioned(corpus.folder / MANIFEST, _VERSION, content)


def has_manifest(folder: Path) -> bool:
    """Whether `corpus.json` is ours, and not some other file of that name."""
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
