"""Answer a file of prompts, into a JSON Lines file that has each record in its place.

The records are taken a window at a time. A window is sorted by length, cut into batches that the
data-parallel replicas share, and appended to the output. So a killed command goes on from there.
"""

from __future__ import annotations

import itertools
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch.distributed as dist
from tqdm import tqdm

from megatron_ext.data import chats
from megatron_ext.data.documents import has_records, read_documents
from megatron_ext.data.inputs import find_files
from megatron_ext.data.pair_files import naming
from megatron_ext.data.records import Record, read_records
from megatron_ext.inference.decoding import PromptState
from megatron_ext.inference.generation import initial_state
from megatron_ext.inference.prompting import Prompting
from megatron_ext.models.initialize import derive_seed
from megatron_ext.tokenizers.chat import Chat
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.files import read_versioned, write_versioned

FORMAT_VERSION = 1  # of the settings beside the output
PROMPT_KEYS = (*chats.MESSAGES_KEYS, "prompt", "instruction", "text")
ADDED_KEYS = ("completion", "error")
WINDOW_BATCHES = 8  # at most, for each replica. The first windows are smaller.

Continue = Callable[[list[list[int]], int], list[PromptState]]  # takes prompts and a seed


def read_prompts(name: str, key: str | None) -> Iterator[tuple[Record, str | Chat]]:
    """Yield each record with its prompt. A text file has one on each line."""
    for file in find_files([name])[0]:
        records: Iterator[Record]
        if any(has_records(file, each) for each in ([key] if key else PROMPT_KEYS)):
            records = read_records(file, None, lambda size: None)
        else:
            lines = enumerate(filter(None, read_documents(file, "line")), 1)
            records = (Record({key or "prompt": text}, file, "line", n) for n, text in lines)
        for record in records:
            record.check(_line(record.values))
            own = key or next(
                (x for x in PROMPT_KEYS if record.values.get(x) is not None), "prompt"
            )
            record.get(own, "choose one with --prompt-key")
            with naming(record.place):
                yield record, chats.question(record.values, own)


class PromptFile:
    """The work of `sagpt generate --input`. All ranks make one, and the first rank writes."""

    def __init__(self, name: str, key: str | None, output: Path) -> None:
        """Read all prompts once, so that a mistake shows before the model is loaded."""
        self._read, self._output = lambda: read_prompts(name, key), output
        self._settings = output.with_name(f".{output.name}.settings.json")
        if output.resolve() in [file.resolve() for file in find_files([name])[0]]:
            raise UsageError(f"--output {output} is also the input: name another file")
        if output.suffix.lower() not in (".jsonl", ".ndjson", ".json", ""):
            raise UsageError(f"--output is written as JSON Lines: end {output} in .jsonl")
        self._total = sum(1 for _ in self._read())
        if not self._total:
            raise UsageError(f"{name} holds no prompt")

    def answer(
        self, prompting: Prompting, run: Continue, settings: dict[str, Any], batch_size: int
    ) -> dict[str, Any]:
        """Answer what the output still lacks. `settings` must be those that began it."""
        is_writer, replicas = dist.get_rank() == 0, prompting.model.pg_collection.dp
        found: list[Any] = [None]
        if is_writer:
            try:
                found = [self._take_over(settings)]
            except (UsageError, OSError) as error:
                found = [describe(error)]
        dist.broadcast_object_list(found)
        if isinstance(found[0], str):
            raise UsageError(found[0])
        (done, errors, seed), first, batches = found[0], 0, replicas.size()
        kept, records, pause = done, self._read(), 0.1 if sys.stderr.isatty() else 10
        shown = {"initial": done, "total": self._total, "unit": " prompts", "mininterval": pause}
        with tqdm(**shown, disable=not is_writer) as bar:
            while window := list(itertools.islice(records, batches * batch_size)):
                if first + len(window) > done:
                    prompts = [prompt for _, prompt in window]
                    added = _answer(prompting, run, prompts, batch_size, derive_seed(seed, first))
                    rows = [_joined(x.values, y) for (x, _), y in zip(window, added, strict=True)]
                    rows = rows[done - first :]
                    done, errors = done + len(rows), errors + sum("error" in row for row in rows)
                    if is_writer:
                        with self._output.open("a", encoding="utf-8") as file:
                            file.writelines(map(_line, rows))
                    bar.update(len(rows))
                first += len(window)
                batches = min(2 * batches, WINDOW_BATCHES * replicas.size())
        return {"output": str(self._output), "records": done, "kept": kept, "errors": errors}

    def _take_over(self, settings: dict[str, Any]) -> tuple[int, int, int]:
        """Lock and check the output. Return its records, their errors and the seed."""
        self._output.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._settings.with_suffix(".lock"))
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"another command is writing {self._output}") from None
        done, errors, size = self._count_answers()
        stored = {"settings": settings, "seed": settings["seed"]}
        if done and self._settings.exists():
            stored = read_versioned(self._settings, FORMAT_VERSION)
        for name in (name for name in settings if stored["settings"].get(name) != settings[name]):
            raise UsageError(
                f"{self._output} was begun with another {name.replace('_', '-')}: repeat that "
                "command, or name another --output"
            )
        seed = random.getrandbits(63) if stored["seed"] is None else stored["seed"]
        write_versioned(self._settings, FORMAT_VERSION, {"settings": settings, "seed": seed})
        with self._output.open("ab") as file:
            file.truncate(size)  # a kill may have cut the last line
        return done, errors, seed

    def _count_answers(self) -> tuple[int, int, int]:
        """Count the output's whole lines, its errors and their bytes. Refuse any other file."""
        done = errors = size = 0
        with self._output.open("a+b") as file:
            file.seek(0)
            for line, asked in itertools.zip_longest(file, self._read()):
                if line is None:
                    break
                start = _line(_joined(asked[0].values, {"completion": 0}))[:-3] if asked else "\0"
                if not start.encode().startswith(line[: len(start.encode())]):
                    raise UsageError(
                        f"{self._output}, line {done + 1}, does not answer this input: name "
                        "another --output, or delete the file"
                    )
                if line.endswith(b"\n"):
                    done, size = done + 1, size + len(line)
                    errors += line[len(start.encode()) :].startswith(b"null")
        return done, errors, size


def _answer(
    prompting: Prompting, run: Continue, prompts: list[str | Chat], size: int, seed: int
) -> list[dict[str, Any]]:
    """Return the keys to add to each prompt's record. Collective."""
    added: dict[int, dict[str, Any]] = {}
    encoded, replicas = {}, prompting.model.pg_collection.dp
    for place, prompt in enumerate(prompts):
        try:
            ids = prompting.encode(prompt)
            initial_state(prompting.model, ids, 0)
            encoded[place] = ids
        except UsageError as error:
            added[place] = {"completion": None, "error": str(error)}
    longest_first = sorted(encoded, key=lambda place: -len(encoded[place]))
    batches = list(itertools.batched(longest_first, size))
    for batch in batches[replicas.rank() :: replicas.size()]:
        rows = run([encoded[place] for place in batch], derive_seed(seed, batch[0]))
        for place, row in zip(batch, rows, strict=True):
            added[place] = {"completion": prompting.decode(encoded[place], row.continuation)}
    everyones: list[Any] = [None] * replicas.size()
    dist.all_gather_object(everyones, added, group=replicas)
    added = {place: keys for each in everyones for place, keys in each.items()}
    return [added[place] for place in range(len(prompts))]


def _joined(values: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Add the keys. Where the record has one already, its value moves to `original_KEY`."""

    def renamed(key: str) -> str:
        while key in values:
            key = f"original_{key}"
        return key

    return {renamed(key) if key in ADDED_KEYS else key: x for key, x in values.items()} | added


def _line(values: dict[str, Any]) -> str:
    return json.dumps(values, ensure_ascii=False, default=str) + "\n"
