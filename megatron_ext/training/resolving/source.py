"""Which data a run reads: a prepared corpus, Megatron's data flags, or the built-in text."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

from megatron_ext.config.flags import Flags
from megatron_ext.config.presets import find_preset
from megatron_ext.data.blends import (
    Blend,
    parse_blend,
    parse_corpora,
    read_blend,
    read_split_blends,
)
from megatron_ext.data.builtin import prepare_builtin
from megatron_ext.data.corpus import corpus_at
from megatron_ext.data.inspect import blend_fingerprint, check_tokens, fingerprint, index_version
from megatron_ext.data.integrity import check_corpus
from megatron_ext.tokenizers import Tokenizer, choose_tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.tokenizers.base import Frame
from megatron_ext.tokenizers.special import with_tokens
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.training.resolving.tokenizer_flags import named_tokenizers
from megatron_ext.util.errors import UsageError

BUILTIN_VOCAB_SIZE = 2048
DEFAULT_SPLIT = "98,2,0"
SPLIT_PATH_FLAGS = ("train_data_path", "valid_data_path", "test_data_path")
PER_SPLIT_FLAGS = (*SPLIT_PATH_FLAGS, "per_split_data_args_path")
DATA_FLAGS = ("data_path", "data_args_path", "mock_data", *PER_SPLIT_FLAGS)


@dataclass(frozen=True)
class Source:
    """The data of a run: its corpora, their vocabulary and their fingerprints."""

    name: str
    vocab_size: int
    eod_id: int
    tokenizer_paths: tuple[Path, ...]  # the arguments of `read_tokenizer`, if there is one
    fingerprint: str  # of the training tokens and their weights, wherever they are stored
    flags: dict[str, Any]  # Megatron's, where they were derived
    dataset_flags: dict[str, Any]  # Megatron's, for the blends as read here and the index folder
    training: list[tuple[str, str]]  # each corpus's prefix and fingerprint
    validation: list[tuple[str, str]]
    weights: list[float] | None  # of the training corpora
    kinds: set[str]  # of the training corpora
    prompt_frame: Frame | None  # of the first of them that has one
    fine_tuning: dict[str, Any] = field(default_factory=dict)  # defaults that follow from the data
    special_ids: dict[str, int] = field(default_factory=dict)  # that the objective needs
    added_rows: int = 0  # the part of `vocab_size` that was added for them, or by --vocab-size

    def tokenizer(self) -> Tokenizer | None:
        if not self.tokenizer_paths:
            return None
        return with_tokens(read_tokenizer(*self.tokenizer_paths), list(self.special_ids))


def find_source(flags: Flags, run_dir: Path, start: StartingPoint | None) -> Source:
    """Find and check the data, on one rank. It may prepare the built-in corpus."""
    named = _data_flags(flags)
    blends = _blends(flags) if named else _own_blends(flags, run_dir, start)
    derived: dict[str, Any] = {} if named else {flag: x.words() for flag, x in blends.items()}
    if not flags.chosen("split", "valid_corpus", *PER_SPLIT_FLAGS):
        stored = start and start.training and start.training.data_order["split"]
        derived["split"] = stored or DEFAULT_SPLIT
    prefixes = list(dict.fromkeys(path for blend in blends.values() for path in blend.prefixes))
    fingerprints = {prefix: fingerprint(prefix) for prefix in prefixes}
    index_folder = Path(flags.data_cache_path or run_dir / "data-index", _contents(fingerprints))

    tokenizer_paths, tokenizer = _tokenizer(flags, prefixes, start)
    vocab_size, eod_id = _vocabulary(flags, tokenizer, start)
    splits = flags.reset_attention_mask or flags.reset_position_ids or flags.eod_mask_loss
    for prefix in prefixes:
        check_tokens(prefix, vocab_size, eod_id if splits else None)

    training, weights = next(iter(blends.values()), Blend([], None))
    held_out = blends.get("data_path") or blends.get("valid_data_path") or Blend([], None)
    corpora = list(map(corpus_at, training))
    kinds = {corpus.kind if corpus else "text" for corpus in corpora}
    if kinds - {"text"} and not (flags.chosen("objective") or flags.own_objective):
        derived["objective"] = "pairs"
    name = " ".join(flags.corpus or ["the built-in corpus"])
    if named:
        name = ", ".join(training) or "Megatron's mock data"
    digest = blend_fingerprint([fingerprints[prefix] for prefix in training], weights)
    dataset_flags: dict[str, Any] = dict.fromkeys(("data_args_path", "per_split_data_args_path"))
    dataset_flags |= {flag: blend.words() for flag, blend in blends.items()}
    dataset_flags["data_cache_path"] = str(index_folder)
    return Source(
        name=name,
        vocab_size=vocab_size,
        eod_id=eod_id,
        tokenizer_paths=tokenizer_paths,
        fingerprint=digest,
        flags=derived,
        dataset_flags=dataset_flags,
        training=[(prefix, fingerprints[prefix]) for prefix in training],
        validation=[(prefix, fingerprints[prefix]) for prefix in held_out.prefixes],
        weights=weights,
        kinds=kinds,
        prompt_frame=next((x.prompt_frame for x in corpora if x and x.prompt_frame), None),
        added_rows=max(0, vocab_size - start.manifest.shape.vocab_size) if start else 0,
    )


def _data_flags(flags: Flags) -> list[str]:
    """List Megatron's data flags that were given, and refuse those that contradict each other."""
    names = [name for name in DATA_FLAGS if name in flags.given]
    typed = [flags.given[name] for name in names]
    if flags.corpus and names == ["valid_data_path"]:
        return []
    if typed and (own := flags.chosen("corpus", "valid_corpus")):
        raise UsageError(f"{flags.given[min(own)]} and {typed[0]} both name the data: keep one")
    if len(names) > 1 and (alone := [name for name in names if name not in SPLIT_PATH_FLAGS]):
        other = next(name for name in names if name != alone[0])
        raise UsageError(
            f"{flags.given[alone[0]]} and {flags.given[other]} both name the data: keep one, or "
            "use --train-data-path with --valid-data-path"
        )
    if names and names[0] in SPLIT_PATH_FLAGS[1:]:
        raise UsageError(f"{typed[0]} needs --train-data-path beside it")
    if names and names[0] in PER_SPLIT_FLAGS and "split" in flags.given:
        raise UsageError(f"{typed[0]} is used whole, so --split has nothing to divide: drop it")
    return typed


def _own_blends(flags: Flags, run_dir: Path, start: StartingPoint | None) -> dict[str, Blend]:
    """Open the prepared corpora, by the flag of Megatron's that takes each."""
    training = _corpora(flags, run_dir, start)
    if flags.valid_corpus:
        return {"train_data_path": training, "valid_data_path": parse_corpora(flags.valid_corpus)}
    if flags.valid_data_path:
        return {"train_data_path": training} | _blends(flags)
    return {"data_path": training}


def _corpora(flags: Flags, run_dir: Path, start: StartingPoint | None) -> Blend:
    """Open `--corpus`, or else the built-in corpus."""
    if flags.corpus:
        return parse_corpora(flags.corpus)
    size = flags.vocab_size or (start.manifest.shape.vocab_size if start else BUILTIN_VOCAB_SIZE)
    given = _given(flags, start)
    tokenizer = read_tokenizer(*given[0]) if given else None
    corpus = prepare_builtin(run_dir / "corpus", min(size, BUILTIN_VOCAB_SIZE), tokenizer)
    return Blend([corpus.prefix], None)


def _blends(flags: Flags) -> dict[str, Blend]:
    """Read the blends, by the flag that takes each as words. The training data comes first."""
    if flags.data_args_path is not None:
        return {"data_path": read_blend(Path(flags.data_args_path))}
    if flags.per_split_data_args_path is not None:
        blends = read_split_blends(Path(flags.per_split_data_args_path))
        return {flag: blend for flag, blend in zip(SPLIT_PATH_FLAGS, blends, strict=True) if blend}
    given = flags.chosen("data_path", *SPLIT_PATH_FLAGS)
    return {flag: parse_blend(words, flags.given[flag]) for flag, words in given.items()}


def _contents(fingerprints: dict[str, str]) -> str:
    """Check the prepared corpora, and hash the content of all splits to name their index.

    Megatron names an index after a corpus's path, and so would take a stale one. A fingerprint
    only samples a large corpus, so the recorded hash is added, or else the time of writing.
    """
    digest = hashlib.sha256()
    for prefix, sampled in fingerprints.items():
        if corpus := corpus_at(prefix):
            check_corpus(corpus)
        version = corpus.fingerprint if corpus else index_version(prefix)
        digest.update(f"{sampled} {version}".encode())
    return digest.hexdigest()[:16]


def _tokenizer(
    flags: Flags, prefixes: list[str], start: StartingPoint | None
) -> tuple[tuple[Path, ...], Tokenizer | None]:
    """Find the tokenizer that the data was made with, which must be that of the weights too."""
    folders = [Path(prefix).parent for prefix in prefixes if Path(prefix).stem == "corpus"]
    corpora = [(folder,) for folder in folders if has_tokenizer(folder)]
    found = {paths: read_tokenizer(*paths) for paths in (*corpora, *_given(flags, start))}
    paths = choose_tokenizer(found) if found else ()
    return paths, found.get(paths)


def _given(flags: Flags, start: StartingPoint | None) -> list[tuple[Path, ...]]:
    """List the tokenizers of the flags and of the starting weights."""
    stored = [(start.folder,)] if start and has_tokenizer(start.folder) else []
    return [*named_tokenizers(flags), *stored]


def _vocabulary(
    flags: Flags, tokenizer: Tokenizer | None, start: StartingPoint | None
) -> tuple[int, int]:
    """Return the model's vocabulary size, which may exceed the tokenizer's, and the end token."""
    size = flags.vocab_size or (start.manifest.shape.vocab_size if start else 0)
    if start and start.resumes:  # --vocab-size does not count the tokens that the run has added
        stored = start.manifest.shape.vocab_size
        if size < stored and {size, stored - 1} <= {*start.manifest.objective.special_ids.values()}:
            size = stored
    needed, eod_id = 1, start.manifest.end_token_id if start else None
    if tokenizer:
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
    # A model may lack its tokenizer's last tokens, such as a pad token. The data's ids are checked.
    is_the_models = start and size >= start.manifest.shape.vocab_size and (eod_id or 0) < size
    if size < needed and not is_the_models:
        raise UsageError(
            f"the data has token ids beyond the vocabulary of {size}: use --vocab-size {needed}"
        )
    if flags.null_tokenizer_eod_id is not None:
        eod_id = flags.null_tokenizer_eod_id
    return size, size - 1 if eod_id is None else eod_id
