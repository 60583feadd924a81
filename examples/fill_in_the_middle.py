"""This example adds an objective: the text around a gap is the prefix, and the gap is the target.

torchrun examples/fill_in_the_middle.py --run-dir runs/fim
sagpt generate runs/fim --prompt "<fim_prefix>Return the<fim_suffix> of a list.<fim_middle>"
"""

import sys
from dataclasses import dataclass

import torch

from megatron_ext.masks import Batch, build_batch
from megatron_ext.objectives import Row
from megatron_ext.pretrain import main


@dataclass(frozen=True)
class FillInTheMiddle:
    end_weight: float = 2.0  # knowing where a gap ends counts for more than one of its tokens

    name = "fill-in-the-middle"
    special_tokens = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    extra_tokens = -4  # room for those three and the end token

    def sample(self, row: Row) -> Batch:
        text = row.tokens.tolist()
        start, stop = sorted(row.random.sample(range(len(text) + 1), 2))
        before, after, middle = (row.special_ids[name] for name in self.special_tokens)
        prompt = [before, *text[:start], after, *text[stop:], middle]
        tokens = torch.tensor([[*prompt, *text[start:stop], row.eod_id]])
        batch = build_batch(tokens, prefix_lengths=[len(prompt)])
        batch.loss_mask[0, -1] = self.end_weight
        return batch


if __name__ == "__main__":
    sys.exit(main(objective=FillInTheMiddle()))
