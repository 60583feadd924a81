"""This module reads and checks Megatron's blends, `[WEIGHT] PREFIX...`, from a flag or a file."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.documents import FORMATS, extension
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_text

SPLIT_NAMES = ("train", "valid", "test")

_FORM = "write WEIGHT PATH for every corpus, as in `0.7 A 0.3 B`, or paths alone"
_LIKE_A_WEIGHT = re.compile(r"[-+]?[.,]?\d[\d.,/]*[%:]?")
_COMMENT = re.compile(r"(^|\s)#.*")
_WORD = re.compile(r""""([^"\n]+)"|'([^'\n]+)'|(\S+)""")


class Blend(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None

    def words(self) -> list[str]:
        """Spell the blend as Megatron's flags take it."""
        if self.weights is None:
            return self.prefixes
        pairs = zip(map(repr, self.weights), self.prefixes, strict=True)
        return [word for pair in pairs for word in pair]


def parse_blend(words: Sequence[str], where: str) -> Blend:
    """Read a blend whose corpora all exist. `where` is the flag or file, for messages."""
    words = [word.strip() for word in words]
    try:
        blend = _parse(words, _is_prefix)
        for prefix in blend.prefixes:
            _check_prefix(prefix)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return blend


def parse_corpora(words: Sequence[str]) -> Blend:
    """Read `--corpus`, which names prepared folders in place of prefixes."""
    try:
        blend = _parse(list(words), os.path.isdir) if len(words) > 1 else Blend(list(words), None)
    except UsageError as error:
        raise UsageError(f"--corpus: {error}") from None
    return Blend([read_corpus(Path(folder)).prefix for folder in blend.prefixes], blend.weights)


def read_blend(path: Path) -> Blend:
    """Read a `--data-args-path` file, which may have comments and quoted paths."""
    where = f"--data-args-path {path}"
    text = _read_text(path, where)
    if text.lstrip().startswith(("{", "[")):
        raise UsageError(f"{where} is JSON: use --per-split-data-args-path, or {_FORM}")
    return parse_blend(_words(text), where)


def read_split_blends(path: Path) -> list[Blend | None]:
    """Read a `--per-split-data-args-path` file: a JSON object with a blend for each split."""
    where = f"--per-split-data-args-path {path}"
    form = 'write {"train": "[WEIGHT] PATH...", "valid": ..., "test": ...}'
    try:
        content = json.loads(_read_text(path, where))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON ({error}): {form}") from None
    if not isinstance(content, dict) or not content.get("train"):
        raise UsageError(f'{where} has no "train" blend: {form}')
    if len(content.keys() & SPLIT_NAMES) < min(len(content), len(SPLIT_NAMES)):
        raise UsageError(f'{where} has the key "{min(content.keys() - SPLIT_NAMES)}": {form}')
    return [
        parse_blend(_words(content[name]), f'{where}, "{name}"') if content.get(name) else None
        for name in SPLIT_NAMES
    ]


def _read_text(path: Path, where: str) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise UsageError(f"{where}: {error.strerror}: give a file that lists corpora") from None


def _words(blend: object) -> list[str]:
    if isinstance(blend, list):
        return [str(word) for word in blend]
    words = map("".join, _WORD.findall(_COMMENT.sub("", str(blend))))
    return [word for word in words if word != "\\"]  # lines pasted from a shell script


def _parse(words: list[str], exists: Callable[[str], bool]) -> Blend:
    if not words:
        raise UsageError(f"no corpus is named: {_FORM}")
    numbers = [_number(word) for word in words]
    for word, number in zip(words, numbers, strict=True):
        if number is None and _LIKE_A_WEIGHT.fullmatch(word) and not exists(word):
            raise UsageError(f"the weight {word} is not a plain number: write it like 0.3 or 30")
    loose = [n is not None and not exists(w) for w, n in zip(words, numbers, strict=True)]
    if len(words) % 2 == 0 and None not in numbers[::2] and not any(loose[1::2]):
        return Blend(
            words[1::2], [_weight(*pair) for pair in zip(words[::2], words[1::2], strict=True)]
        )
    if not any(loose):
        return Blend(words, None)
    at = next(at for at in range(0, len(words), 2) if loose[at : at + 2] != [True, False])
    problem = "is a weight with no path after it" if loose[at] else "has no weight before it"
    raise UsageError(f"{words[at]} {problem}: {_FORM}")


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _weight(word: str, prefix: str) -> float:
    if not 0 < float(word) < math.inf:
        raise UsageError(
            f"the weight of {prefix} is {word}: give a number above 0, or leave the corpus out"
        )
    return float(word)


def _is_prefix(word: str) -> bool:
    return Path(f"{word}.idx").is_file()


def _check_prefix(prefix: str) -> None:
    """Refuse a path that is not the name before `.bin` and `.idx`, saying what it is instead."""
    path = Path(prefix)
    missing = [name for name in (f"{prefix}.idx", f"{prefix}.bin") if not Path(name).is_file()]
    if not missing:
        return
    if len(missing) == 1:
        raise UsageError(f"{missing[0]} does not exist: a corpus needs both its .bin and its .idx")
    if path.is_dir():
        inside = [str(index.with_suffix("")) for index in sorted(path.glob("*.idx"))]
        fix = f"give {' or '.join(inside[:3])}" if inside else "make one with `sagpt prepare`"
        raise UsageError(f"{prefix} is a folder, not the name before a .bin and .idx: {fix}")
    if path.suffix in (".bin", ".idx", ".json") and _is_prefix(str(path.with_suffix(""))):
        raise UsageError(f"{prefix} has an extension: give {path.with_suffix('')}")
    if path.is_file() and extension(path) in FORMATS:
        raise UsageError(f"{prefix} is not tokenized: make a corpus of it with `sagpt prepare`")
    if re.search(r"[,;]|^[\d.]+[:=]|\s", prefix):
        fix = "separate weights and paths with spaces alone, each as a word of its own"
    elif re.search(r"^~|[$*]", prefix):
        fix = "write the path out, since ~, $ and * are not expanded here"
    else:
        fix = "a data path is the name before .bin and .idx"
        fix += "" if path.is_absolute() else f", from the working folder {Path.cwd()}"
    raise UsageError(f"{missing[0]} does not exist: {fix}")
