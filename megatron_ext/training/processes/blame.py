"""Deciding from the ranks' answers which of them failed, and wording that."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

# What gloo and NCCL raise when the trouble is at the other end. gloo's is a plain RuntimeError.
LOST_PARTNER = r"/gloo/|NCCL|Connection (closed|reset) by peer"
MAX_NAMED = 8


class Answer(NamedTuple):
    """What a rank says of itself."""

    is_waiting: bool
    error: str = ""  # its own, unless it was waiting

    @classmethod
    def after(cls, error: BaseException) -> Answer:
        text = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        is_lost = isinstance(error, RuntimeError) and re.search(LOST_PARTNER, text)
        return cls(isinstance(error, dist.DistError) or bool(is_lost), text)


class Verdict(NamedTuple):
    kind: str  # of the event: "hang" or "crash"
    ranks: list[int]  # those to blame
    message: str


def judge(answers: Mapping[int, Answer], gone: Collection[int], hosts: Sequence[str]) -> Verdict:
    """Name the ranks to blame. `gone` are those that gave no answer and have closed their sockets.

    A death explains why others are silent or busy, so it counts first.
    """
    silent = [rank for rank in range(len(hosts)) if rank not in answers]
    astray = [rank for rank in sorted(answers) if not answers[rank].is_waiting]
    raised = [rank for rank in astray if answers[rank].error]
    if raised:
        kind, ranks, how = "crash", raised, f"died of {answers[raised[0]].error}"
    elif gone:
        kind, ranks, how = "crash", sorted(gone), "died without an error, as if killed"
    elif silent:
        kind, ranks, how = "hang", silent, "hung, and gave no answer: stopped, frozen or cut off"
    elif astray:
        kind, ranks, how = "hang", astray, "hung outside any collective: see the stack in train.log"
    else:
        return _without_a_culprit(answers)
    if len(ranks) == len(hosts):
        return Verdict(kind, [], f"every rank {how}. No one rank or node is to blame")
    others = "The other ranks only waited for " + ("it" if len(ranks) == 1 else "them")
    return Verdict(kind, ranks, f"{name_ranks(ranks, hosts)} {how}. {others}")


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:MAX_NAMED])
    return names + (f" and {len(ranks) - MAX_NAMED} more" if len(ranks) > MAX_NAMED else "")


def _without_a_culprit(answers: Mapping[int, Answer]) -> Verdict:
    error = next((answer.error for answer in answers.values() if answer.error), None)
    what = f"a collective failed ({error})" if error else "the job hung"
    return Verdict(
        "crash" if error else "hang",
        [],
        f"{what}, but every rank was alive and waiting, so none can be blamed: suspect the "
        "network or a GPU, and see the stacks in train.log",
    )
