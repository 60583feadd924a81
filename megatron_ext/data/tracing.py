"""Find the documents and the text behind a step, from what each start of a run has recorded."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.utils import Split
from megatron.core.tokenizers import MegatronTokenizer

from megatron_ext.checkpoint.folders import find_checkpoint, latest_checkpoint
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.config.course import Course
from megatron_ext.data.corpus import TOKENS_FILE, corpus_names
from megatron_ext.data.dataset import locate_row
from megatron_ext.data.inspect import blend_fingerprint, fingerprint
from megatron_ext.data.mixture import Mixture, members
from megatron_ext.data.pair_rows import PairRows
from megatron_ext.data.rows import Rows, RowsBuilder
from megatron_ext.tokenizers import has_tokenizer, read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned


@dataclass(frozen=True)
class Reading:
    """How a job reads its data. `run.json` stores this, with paths relative to the run folder."""

    after_step: int
    last_step: int
    stretches: list[Any]  # of its course
    prefixes: list[str]
    fingerprint: str  # of them all, with their weights
    row_length: int
    reads_pairs: bool
    seed: int
    split: str | None
    mixture: dict[str, Any]
    weights: list[float] | None = None
    # These let Megatron find the index that the job has built, which for a large run takes long.
    typed_prefixes: tuple[str, ...] = ()
    index_folder: str = ""
    index_size: int = 0
    vocabulary: tuple[int, int] = (1, 0)  # its size, and the end token


def trace(run: Path, step: int) -> list[dict[str, Any]]:
    """Return each row of a step, with its corpus, its documents' numbers, its ids and its text."""
    reading = _reading_of(run, step)
    mixture = Mixture(**reading.mixture)
    if step <= reading.stretches[0][0] or step > reading.last_step:
        known = f"{reading.stretches[0][0] + 1} to {reading.last_step}"
        raise UsageError(f"--step {step}: {run} has recorded the samples of steps {known}")
    indices = Course(reading.stretches).samples_of(step)
    if indices[0] < mixture.since:
        raise UsageError(f"--step {step}: {run} has not recorded its weights before --reweight")
    with tempfile.TemporaryDirectory() as scratch:
        blend = _open(run, reading, Path(scratch), indices.stop)
        mixture.seek(blend)
        paths = [each.dataset_path for each in members(blend)]
        names = dict(zip(paths, corpus_names(paths), strict=True))
        folders = [Path(paths[0]).parent, latest_checkpoint(run / "checkpoints")]
        tokenizer = next((read_tokenizer(x) for x in folders if x and has_tokenizer(x)), None)
        found = []
        for index in indices:
            rows, row = locate_row(blend, index - mixture.since, reading.seed, mixture.strides)
            tokens, documents = rows.trace(row)
            place = {"index": index, "corpus": names[rows.dataset_path], "documents": documents}
            found.append(
                place | {"token_ids": tokens, "text": tokenizer and tokenizer.decode(tokens)}
            )
        return found


def _reading_of(run: Path, step: int) -> Reading:
    """Return the reading of the job that took this step, or else the nearest one."""
    starts = read_versioned(run / "run.json", 1).get("starts", [])
    try:
        readings = [Reading(**each["reading"]) for each in starts if each.get("reading")]
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{run / 'run.json'} is damaged: {error!r}") from None
    earlier = [each for each in readings if each.after_step < step]
    return earlier[-1] if earlier else readings[0] if readings else _from_checkpoint(run)


def _from_checkpoint(run: Path) -> Reading:
    """Take the reading from a checkpoint, which has all of it for one corpus and one batch size."""
    folder = find_checkpoint(run, accepts_diverged=True)
    manifest = read_manifest(folder)
    stored, objective = manifest.training, manifest.objective
    is_even = stored and stored.consumed_samples == manifest.step * stored.global_batch_size
    if not (stored and stored.corpus and is_even):
        raise UsageError(
            f"{run} has not recorded which corpora it reads: resume it once, with real data"
        )
    order = stored.data_order
    return Reading(
        0,
        manifest.step,
        [(0, 0, stored.global_batch_size)],
        [str((folder.parent / stored.corpus / TOKENS_FILE).resolve().with_suffix(""))],
        order["corpus"],
        objective.row_length(order["seq_length"]),
        objective.reads_pairs,
        order["seed"],
        order["split"],
        {"since": 0},
    )


def _open(run: Path, reading: Reading, scratch: Path, samples: int) -> Any:
    """Open the training rows. Any index that is missing goes into `scratch`."""
    prefixes = [str(run / prefix) for prefix in reading.prefixes]
    if blend_fingerprint(list(map(fingerprint, prefixes)), reading.weights) != reading.fingerprint:
        raise UsageError(f"{', '.join(prefixes)} has changed since {run} read it: put it back")
    if [Path(x).resolve() for x in reading.typed_prefixes] == [Path(x).resolve() for x in prefixes]:
        prefixes = list(reading.typed_prefixes)
        for file in (run / reading.index_folder).glob("*-*"):
            (scratch / file.name).symlink_to(file.resolve())
    blend, (vocab_size, eod_id) = (prefixes, reading.weights), reading.vocabulary
    config = GPTDatasetConfig(
        random_seed=reading.seed,
        sequence_length=reading.row_length - 1,
        blend=blend if reading.split else None,
        blend_per_split=None if reading.split else [blend, None, None],
        split=reading.split,
        path_to_cache=str(scratch),
        tokenizer=MegatronTokenizer.from_pretrained(
            metadata_path={"library": "null-text"}, vocab_size=vocab_size, eod_id=eod_id
        ),
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    kind, sizes = (
        PairRows if reading.reads_pairs else Rows,
        [max(samples, reading.index_size), 1, 1],
    )
    return RowsBuilder(config, kind, sizes, evaluates=False).build()[Split.train.value]
