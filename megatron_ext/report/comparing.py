"""Tell when runs' losses are means over different targets, and so cannot be compared."""

from __future__ import annotations

import re
from collections.abc import Sequence

from megatron_ext.report.runs import LoggedRun, LoggedStart

# These decide the targets. Each is a line of the summary, and a pattern for the part that matters.
_DECIDING = {
    "objective": ("objective", r"^(.*?)(?:, the [a-z ]+ read (?:both ways|causally))?$"),
    "data": ("data", r"(.*)"),
    "sequence length": ("batch", r"x (\d+) tokens"),
    "vocabulary": ("model", r"vocabulary (\d+)"),
}


def comparison_warnings(runs: Sequence[LoggedRun], axis: str) -> list[str]:
    """Warn if the runs differ in what they score, as of their latest starts."""
    known = [_targets(run.starts[-1]) for run in runs if run.starts]
    values = {name: list(dict.fromkeys(each[name] for each in known)) for name in _DECIDING}
    differences = [f"{name} ({' | '.join(each)})" for name, each in values.items() if len(each) > 1]
    if not differences:
        return []
    offer = ""
    if axis == "step":
        offer = ", and --x-axis scored-tokens draws them by what they have scored"
    return [
        f"these runs score different targets, so their losses cannot be compared. They differ in "
        f"{'; '.join(differences)}. `sagpt eval RUN RUN` scores runs on the same targets{offer}"
    ]


def _targets(start: LoggedStart) -> dict[str, str]:
    found = {
        name: re.search(pattern, start.summary.get(line, ""), re.DOTALL)
        for name, (line, pattern) in _DECIDING.items()
    }
    return {name: match[1] if match else "unknown" for name, match in found.items()}
