"""Tell a downloaded data set's training files from its other splits, its card and its metadata.

The names are those by which the datasets library knows them.
"""

from __future__ import annotations

import re
from pathlib import Path

from megatron_ext.data.documents import FORMATS
from megatron_ext.data.records import extension

_SPLIT_WORDS = {  # the first that a name has decides
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|dev|val",
    "train": "train|training",
}
_METADATA = re.compile(
    r"(config|dataset_infos?|dataset_dict|state|dataset-metadata|croissant)\.json|metadata\.\w+"
    r"|(readme|licen[cs]e|citation|changelog)\.(md|txt|rst)",
    re.IGNORECASE,
)


def split_of(name: Path) -> str | None:
    """Name the split of a path inside a data set. A folder's name counts before the file's."""
    # A text's name may be its title, so capitals count there.
    case = re.NOFLAG if FORMATS.get(extension(name)) == "text" else re.IGNORECASE
    for part in name.parts:
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(^|[-._ 0-9])({words})($|[-._ 0-9])", part, case):
                return split
    sharded = re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name.as_posix())
    return sharded[1] if sharded else None


def left_out(folder: Path, files: list[Path]) -> dict[Path, str]:
    """Say of each of a folder's files that is not for training what it is instead."""
    splits = {x: split_of(x.relative_to(folder)) for x in files if not _METADATA.fullmatch(x.name)}
    named = [split for split in splits.values() if split]
    is_data_set = len(set(named)) > 1 or any(FORMATS[extension(x)] != "text" for x in splits)
    found = {
        file: "that describe the data set"
        for file in files
        if splits and file not in splits and (is_data_set or _is_card(file))
    }
    if len(set(splits.values())) > 1 and set(named) - {"train"}:
        has_own_split = "train" in named and 2 * len(named) > len(splits)
        for file, split in splits.items():
            if split != "train" and (split or has_own_split):
                found[file] = f"of the {split} split" if split else "outside the train split"
    return found


def _is_card(file: Path) -> bool:
    with file.open("rb") as opened:
        return file.name == "README.md" and opened.read(3) == b"---"
