"""Time greedy answers with a model's drafts, against plain decoding and against n-gram lookup.

Usage: python scripts/measure_drafts.py RUN QUESTIONS.txt...

The methods take turns on each question, one question at a time, in fp32.
"""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from megatron_ext.inference.drafting import Lookup
from megatron_ext.inference.generation import continue_prompts, tokens_per_pass
from megatron_ext.inference.prompting import Prompting
from megatron_ext.inference.sampling import Sampler
from megatron_ext.models import load_model, load_tokenizer

QUESTIONS, MAX_NEW_TOKENS = 16, 64
LONGEST_MATCH, LOOP_LENGTH = 3, 6  # tokens


def look_up(tokens: list[int]) -> list[int]:
    """Propose what followed the latest earlier occurrence of the longest possible ending."""
    for size in range(LONGEST_MATCH, 0, -1):
        for start in range(len(tokens) - size - 1, -1, -1):
            if tokens[start : start + size] == tokens[-size:]:
                return tokens[start + size :]
    return []


def loops(tokens: list[int]) -> bool:
    """Tell whether a text repeats any run of `LOOP_LENGTH` tokens."""
    runs = [tuple(tokens[at : at + LOOP_LENGTH]) for at in range(len(tokens) - LOOP_LENGTH + 1)]
    return len(set(runs)) < len(runs)


def main(run: Path, *files: Path) -> None:
    model = load_model(run)
    encode = Prompting(model, load_tokenizer(run)).encode
    methods: dict[str, dict[str, Any]] = {
        "plain": {"drafts": False},
        "n-gram lookup": {"lookup": Lookup(look_up, model.shape.draft_tokens)},
        "drafts": {},
    }
    continue_prompts(model, [encode("Hello")], 4, Sampler())  # to warm up
    for file in files:
        rows, seconds = defaultdict(list), defaultdict(float)  # type: ignore[var-annotated]
        for question in file.read_text().splitlines()[:QUESTIONS]:
            for name, options in methods.items():
                began, prompts = time.perf_counter(), [encode(question)]
                rows[name] += continue_prompts(model, prompts, MAX_NEW_TOKENS, Sampler(), **options)
                seconds[name] += time.perf_counter() - began
        for name, own in rows.items():
            same = sum(a.tokens == b.tokens for a, b in zip(own, rows["plain"], strict=True))
            fresh = [row for row in own if not loops(row.continuation)]
            print(
                f"{file.stem}, {name}: {tokens_per_pass(own):.2f} tokens a pass, "
                f"{tokens_per_pass(fresh):.2f} on the {len(fresh)} answers that do not loop; "
                f"{sum(row.written for row in own) / seconds[name]:.1f} tokens/s, "
                f"{seconds['plain'] / seconds[name]:.2f}x; {same} of {len(own)} texts as plain",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
