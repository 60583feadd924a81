"""`hugging_face.json`: what an imported model came with, which its runs and exports keep."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import Manifest, read_manifest
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

ORIGIN_FILE, FORMAT_VERSION = "hugging_face.json", 1
GENERATION_FILE = "generation_config.json"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Origin(NamedTuple):
    family: str | None  # a shape alone does not tell Mistral from Llama
    token_ids: dict[str, Any]  # config.json's; there may be several end tokens
    generation_config: dict[str, Any] | None
    name: str | None = None  # on the Hub, or else its folder's
    license: str | None = None  # as its model card names it

    @property
    def stop_ids(self) -> list[int]:
        """List the tokens at which transformers ends the model's text."""
        return end_tokens(self.generation_config or {}) or end_tokens(self.token_ids)


def write_origin(folder: Path, origin: Origin | None) -> None:
    if origin:
        write_versioned(folder / ORIGIN_FILE, FORMAT_VERSION, origin._asdict())


def find_origin(
    folder: Path, manifest: Manifest, warn: Callable[[str], None] = lambda _: None
) -> Origin | None:
    """Find the settings of the imported model that a checkpoint is, or that its run began from.

    A run's checkpoint of format version 1 or 2 may have no copy, so the run's own origin is asked.
    """
    if (path := folder / ORIGIN_FILE).exists():
        content = read_versioned(path, FORMAT_VERSION)
        try:
            return Origin(**{key: content[key] for key in Origin._fields if key in content})
        except TypeError as error:
            raise UsageError(f"{path} is damaged: {error!r}") from None
    training = manifest.training
    if not training or training.course or not (parent := training.lineage.origin):
        return None
    try:
        found = find_checkpoint(parent, accepts_diverged=True)
        return find_origin(found, read_manifest(found), warn)
    except (UsageError, RecursionError):  # the latter where folders were swapped into a circle
        warn(
            f"{parent}, which this run began from, cannot be read. If it came from Hugging Face, "
            "the export lacks its generation settings and further end tokens"
        )
        return None


def end_tokens(settings: dict[str, Any]) -> list[int]:
    """List transformers' `eos_token_id`, which is none, one or a list."""
    ids = settings.get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def with_end_token(settings: dict[str, Any], token_id: int | None) -> dict[str, Any]:
    """Make generation stop also at the token that ended the training documents."""
    ids = end_tokens(settings)
    if token_id is None or token_id in ids:
        return settings
    return settings | {"eos_token_id": [*ids, token_id] if ids else token_id}
