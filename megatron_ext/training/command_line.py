"""Reading a command line, and reporting all of its mistakes at once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.config.engines import ENGINES
from megatron_ext.config.flags import Flags
from megatron_ext.objectives.custom import Custom, CustomObjective
from megatron_ext.training.flags.checks import find_mistakes, out_of_range
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.resolve import mistakes_of_a_new_run
from megatron_ext.util.errors import UsageError


def read_command_line(argv: Sequence[str], objective: CustomObjective | None = None) -> Flags:
    """Parse and check the flags. A value that is wrong counts as not given for later checks."""
    flags, mistakes = parse_flags(argv)
    wrong, own = out_of_range(flags), None if objective is None else Custom.adapt(objective)
    flags, mistakes = flags.without(*wrong), [*mistakes, *wrong.values()]
    decided: dict[str, Any] = {"objective": own.name} if own else {}
    if flags.load and flags.save and Path(flags.load).resolve() == Path(flags.save).resolve():
        decided["load"] = None  # a run resumes its own checkpoints, if any
    flags = replace(flags.filled({}, decided), own_objective=own)
    if "--deepspeed" in argv and flags.pipeline_model_parallel_size > 1:
        flags = _under_megatron(flags, mistakes)
    try:
        flags = ENGINES[flags.engine].load().with_own_settings(flags)
    except UsageError as error:
        mistakes.append(str(error))
    mistakes += find_mistakes(flags)
    if not mistakes:
        return flags
    # The rest would be found once the data is known, in a second attempt.
    is_resumed = saved_steps(RunFolder.from_flags(flags).checkpoints)
    if not (is_resumed or flags.load or flags.pretrained_checkpoint):
        mistakes += mistakes_of_a_new_run(flags, int(os.environ.get("WORLD_SIZE", 1)))
    raise UsageError("\n".join(mistakes))


def _under_megatron(flags: Flags, mistakes: list[str]) -> Flags:
    """Drop `--deepspeed`, which Megatron-DeepSpeed's scripts pass even for a pipeline."""
    if flags.deepspeed_config:
        mistakes.append(
            f"a pipeline runs under Megatron's engine, which cannot read {flags.deepspeed_config}: "
            "drop --deepspeed_config, and give its settings as flags"
        )
    note = "--deepspeed is not needed: a pipeline runs under Megatron's engine"
    notes = tuple(note if each.startswith("--deepspeed ") else each for each in flags.notes)
    return replace(flags.without("engine", "deepspeed_config"), notes=notes)
