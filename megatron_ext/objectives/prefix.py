"""The prefix LM trains on running text, with a prefix drawn for each document."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from megatron_ext.masks import Batch, PrefixLengths, build_batch, document_ids
from megatron_ext.objectives.base import Objective, option, sample_random, stored
from megatron_ext.objectives.drafts import Drafting
from megatron_ext.util.errors import UsageError


def parse_prefix_length(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@dataclass(frozen=True)
class PrefixLM(Drafting):
    name = "prefix"
    continues_text = True

    prefix_length: int | str = option(
        "--prefix-length",
        "uniform",
        type=parse_prefix_length,
        metavar="uniform|none|N",
        help="tokens read in both directions (default: uniform over the document)",
    )
    block_size: int = option("--block-size", 1, type=int, help="tokens predicted in one step")
    causal_fraction: float = option(
        "--causal-fraction", 0.0, type=float, help="samples with no prefix"
    )
    reset_attention_mask: bool = option("--reset-attention-mask", False)
    reset_position_ids: bool = option("--reset-position-ids", False)
    eod_mask_loss: bool = option("--eod-mask-loss", False)
    # Its first part holds the start token of the corpus's documents, if they have one.
    prompt_frame: Sequence[list[int]] | None = stored("prompt_frame", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        length = self.prefix_length
        if length not in ("uniform", "none") and not (isinstance(length, int) and length > 0):
            raise UsageError(
                f"--prefix-length must be uniform, none or a positive integer, not {length!r}"
            )
        if self.block_size < 1:
            raise UsageError(f"--block-size must be at least 1, not {self.block_size}")
        if not 0 <= self.causal_fraction <= 1:
            raise UsageError(f"--causal-fraction must lie in [0, 1], not {self.causal_fraction}")

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], eod_id: int, length: int) -> Self:
        built = super().from_flags(values, eod_id, length)
        if length + 1 < 2 * built.block_size:
            raise UsageError(
                f"--block-size {built.block_size} is too large at --seq-length {length}: "
                f"use at most {(length + 1) // 2}"
            )
        splits = built.reset_attention_mask or built.reset_position_ids or built.eod_mask_loss
        return built if splits else replace(built, eod_id=None)

    def samples(self, rows: torch.Tensor, length: int, seed: int, indices: Sequence[int]) -> Batch:
        numbered = zip(rows, indices, strict=True)
        batch = self.batch(rows, [self.draw_prefixes(row, seed, index) for row, index in numbered])
        return self.with_drafts(batch, seed, indices)

    def prompt(self, ids: list[int]) -> list[int]:
        start = self.prompt_frame[0] if self.prompt_frame else []
        return ids if ids[: len(start)] == start else [*start, *ids]

    def causal(self) -> Objective:
        return replace(self, prefix_length="none", causal_fraction=0.0)

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        """Draw prefixes as in training, or uniformly for a model that was trained without any."""
        trained = "uniform" if self.prefix_length == "none" else self.prefix_length
        prefix_length = prefix_length or trained
        return replace(self, prefix_length=prefix_length, causal_fraction=0.0, draft_tokens=0)

    def __str__(self) -> str:
        parts = ["no prefix" if self.prefix_length == "none" else f"prefix {self.prefix_length}"]
        parts.append(f"block size {self.block_size}")
        if self.causal_fraction:
            parts.append(f"{self.causal_fraction:.0%} of samples without a prefix")
        parts.append("packed documents" if self.reset_attention_mask else "one document a row")
        return ", ".join(parts) + self.drafts_in_words

    @property
    def splitting_id(self) -> int | None:
        return self.eod_id if self.reset_attention_mask else None

    @property
    def stop_ids(self) -> set[int | None]:
        return {self.eod_id if self.reset_position_ids else self.splitting_id}

    @property
    def predicts_after_end(self) -> bool:
        return not (self.reset_attention_mask or self.eod_mask_loss)

    def draw_prefixes(self, row: torch.Tensor, seed: int, index: int) -> list[int]:
        """Draw a prefix length for each document of `row` that has an input position."""
        draw = sample_random(seed, index)
        document = document_ids(row, self.splitting_id)
        sizes = torch.bincount(document)[: int(document[-2]) + 1].tolist()
        shortest = self.block_size
        longest = [max(shortest, size - self.block_size) for size in sizes]
        if draw() < self.causal_fraction or self.prefix_length == "none":
            return [shortest] * len(sizes)
        if isinstance(self.prefix_length, int):
            return [min(max(self.prefix_length, shortest), most) for most in longest]
        return [shortest + int(draw() * (most - shortest + 1)) for most in longest]

    def prompt_prefix(self, prompt_length: int) -> int:
        if self.prefix_length == "none" or self.causal_fraction == 1:
            return self.block_size
        if isinstance(self.prefix_length, int):
            prompt_length = min(prompt_length, self.prefix_length)
        return max(prompt_length, self.block_size)

    def batch(self, rows: torch.Tensor, prefixes: PrefixLengths) -> Batch:
        """Build the batch, giving each of Megatron's end-of-document flags its own effect."""
        batch = super().batch(rows, prefixes)
        if self.eod_id is None or (self.reset_attention_mask and self.reset_position_ids):
            return batch
        if self.reset_attention_mask:
            return batch._replace(position_ids=torch.arange(rows.shape[1] - 1).repeat(len(rows), 1))
        # Without a prefix, exactly the labels inside their own document are scored.
        split = build_batch(rows, None, self.block_size, self.eod_id)
        if self.eod_mask_loss:
            batch = batch._replace(loss_mask=batch.loss_mask * split.loss_mask)
        return batch._replace(position_ids=split.position_ids) if self.reset_position_ids else batch
