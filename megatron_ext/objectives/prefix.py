"""What a run trains on: how each sample's prefixes are drawn and its documents are kept apart."""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch

from megatron_ext.masks import Batch, PrefixLengths, build_batch, document_ids
from megatron_ext.util.errors import UsageError


def parse_prefix_length(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@dataclass(frozen=True)
class Objective:
    """The fields carry the names of the training flags."""

    prefix_length: int | str = "uniform"  # "uniform", "none" or a fixed length
    block_size: int = 1
    causal_fraction: float = 0.0
    eod_id: int | None = None  # None where the end-of-document token is like any other
    reset_attention_mask: bool = False
    reset_position_ids: bool = False
    eod_mask_loss: bool = False

    def __post_init__(self) -> None:
        length = self.prefix_length
        if length not in ("uniform", "none") and not (isinstance(length, int) and length > 0):
            raise UsageError(
                f"--prefix-length must be uniform, none or a positive integer, not {length!r}"
            )
        if self.block_size < 1:
            raise UsageError(f"--block-size must be at least 1, not {self.block_size}")
        if not 0 <= self.causal_fraction <= 1:
            raise UsageError(f"--causal-fraction must lie in [0, 1], not {self.causal_fraction}")

    def __str__(self) -> str:
        parts = ["no prefix" if self.prefix_length == "none" else f"prefix {self.prefix_length}"]
        parts.append(f"block size {self.block_size}")
        if self.causal_fraction:
            parts.append(f"{self.causal_fraction:.0%} of samples without a prefix")
        parts.append("packed documents" if self.reset_attention_mask else "one document a row")
        return ", ".join(parts)

    @property
    def splitting_id(self) -> int | None:
        """The token after which attention starts afresh."""
        return self.eod_id if self.reset_attention_mask else None

    def draw_prefixes(self, row: torch.Tensor, seed: int, index: int) -> list[int]:
        """One length for each document of `row` that has an input position."""
        # Python promises the same stream from `random()` in every version; NumPy does not.
        draw = random.Random(f"{seed}/{index}").random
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
        """How much of a prompt a model trained this way reads in both directions."""
        if self.prefix_length == "none" or self.causal_fraction == 1:
            return self.block_size
        if isinstance(self.prefix_length, int):
            prompt_length = min(prompt_length, self.prefix_length)
        return max(prompt_length, self.block_size)

    def batch(self, rows: torch.Tensor, prefixes: PrefixLengths) -> Batch:
        """`build_batch`, with Megatron's three end-of-document switches kept apart."""
        batch = build_batch(rows, prefixes, self.block_size, self.splitting_id)
        if self.eod_id is None or (self.reset_attention_mask and self.reset_position_ids):
            return batch
        if not self.reset_attention_mask:
            split = build_batch(rows, None, self.block_size, self.eod_id)
            if self.eod_mask_loss:
                # Without a prefix, exactly the labels inside their own document are scored.
                batch = batch._replace(loss_mask=batch.loss_mask * split.loss_mask)
            return (
                batch._replace(position_ids=split.position_ids)
                if self.reset_position_ids
                else batch
            )
        return batch._replace(position_ids=torch.arange(rows.shape[1] - 1).repeat(len(rows), 1))
