"""Which data a run reads: a prepared corpus, Megatron's data flags, or the built-in text."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ext.config.presets import find_preset
from megatron_ext.data.builtin import prepare_builtin
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.inspect import check_tokens, fingerprint
from megatron_ext.tokenizers import Tokenizer, has_tokenizer, read_tokenizer, require_same_tokenizer
from megatron_ext.training.flags import Flags
from megatron_ext.training.start import StartingPoint
from megatron_ext.util.errors import UsageError

BUILTIN_VOCAB_SIZE = 2048
DEFAULT_SPLIT = "98,2,0"
PER_SPLIT_FLAGS = (
    "train_data_path",
    "valid_data_path",
    "test_data_path",
    "per_split_data_args_path",
)
DATA_FLAGS = ("data_path", "data_args_path", "mock_data", *PER_SPLIT_FLAGS)


@dataclass(frozen=True)
class Source:
    name: str
    vocab_size: int
    eod_id: int
    tokenizer_path: Path | None
    fingerprint: str  # of the training tokens and their weights, wherever they are stored
    flags: dict[str, Any]  # Megatron's, where they were derived

    def tokenizer(self) -> Tokenizer | None:
        return read_tokenizer(self.tokenizer_path) if self.tokenizer_path else None


def find_source(flags: Flags, run_dir: Path, start: StartingPoint | None) -> Source:
    """Find and check the data, on one rank. It may prepare the built-in corpus."""
    named = [flags.given[name] for name in DATA_FLAGS if name in flags.given]
    if flags.corpus and named:
        raise UsageError(f"--corpus and {named[0]} both name the data: keep one")
    derived: dict[str, Any] = {}
    name = str(flags.corpus or "the built-in corpus")
    if flags.corpus:
        derived["data_path"] = [read_corpus(flags.corpus).prefix]
    elif not named:
        size = flags.vocab_size or (
            start.manifest.shape.vocab_size if start else BUILTIN_VOCAB_SIZE
        )
        tokenizer = read_tokenizer(start.folder) if start and has_tokenizer(start.folder) else None
        corpus = prepare_builtin(run_dir / "corpus", min(size, BUILTIN_VOCAB_SIZE), tokenizer)
        derived["data_path"] = [corpus.prefix]
    if not flags.chosen("split", *PER_SPLIT_FLAGS):
        derived["split"] = DEFAULT_SPLIT

    blend, per_split = get_blend_and_blend_per_split(flags.filled({}, derived).namespace())
    blends = per_split or [blend]
    if blends[0] is None and not flags.mock_data:
        raise UsageError(f"{named[0]} needs --train-data-path beside it")
    training, weights = blends[0] or ([], None)
    prefixes = [prefix for each in blends if each for prefix in each[0]]
    digest = hashlib.sha256(repr(([fingerprint(p) for p in training], weights)).encode())

    tokenizer_path = _tokenizer_path(flags, prefixes, start)
    vocab_size, eod_id = _vocabulary(flags, tokenizer_path, start)
    splits = flags.reset_attention_mask or flags.reset_position_ids or flags.eod_mask_loss
    for prefix in prefixes:
        check_tokens(prefix, vocab_size, eod_id if splits else None)
    if named:
        name = ", ".join(training) or "Megatron's mock data"
    return Source(name, vocab_size, eod_id, tokenizer_path, digest.hexdigest()[:16], derived)


def _tokenizer_path(flags: Flags, prefixes: list[str], start: StartingPoint | None) -> Path | None:
    """The tokenizer that the data was made with, which must be that of the weights too."""
    paths = [Path(p).parent for p in prefixes if Path(p).with_suffix(".json").name == "corpus.json"]
    paths = [path for path in paths if has_tokenizer(path)]
    if flags.tokenizer_model and (
        Path(flags.tokenizer_model).exists()
        or flags.tokenizer_type in (None, "HuggingFaceTokenizer")
    ):
        paths.append(Path(flags.tokenizer_model))
    if start and has_tokenizer(start.folder):
        paths.append(start.folder)
    require_same_tokenizer(paths)
    return paths[0] if paths else None


def _vocabulary(
    flags: Flags, tokenizer_path: Path | None, start: StartingPoint | None
) -> tuple[int, int]:
    """The model's vocabulary size, which may exceed the tokenizer's, and the end token."""
    size = flags.vocab_size or (start.manifest.shape.vocab_size if start else 0)
    needed, eod_id = 1, start.manifest.end_token_id if start else None
    if tokenizer_path:
        tokenizer = read_tokenizer(tokenizer_path)
        needed, eod_id = tokenizer.vocab_size, tokenizer.eod_id
    elif flags.tokenizer_type not in (None, "NullTokenizer"):
        try:
            megatrons = build_tokenizer(flags.namespace())
        except Exception as error:  # each of Megatron's tokenizers fails in its own way
            raise UsageError(
                f"cannot build --tokenizer-type {flags.tokenizer_type}: {error}"
            ) from None
        needed, eod_id = megatrons.vocab_size, megatrons.eod
    elif not size and flags.mock_data:
        size = find_preset(flags.preset or "tiny").vocab_size
    elif not size:
        raise UsageError(
            "the data has no tokenizer beside it: give --tokenizer-model or --vocab-size"
        )
    size = size or needed
    if size < needed:
        raise UsageError(
            f"the data has token ids beyond the vocabulary of {size}: use --vocab-size {needed}"
        )
    if flags.null_tokenizer_eod_id is not None:
        eod_id = flags.null_tokenizer_eod_id
    return size, size - 1 if eod_id is None else eod_id
