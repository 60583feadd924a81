"""Define the baseline that one would write without this package.

It is a compiled GPT with FlexAttention and fused AdamW. It has the trainer's precision: 16-bit
weights, with fp32 master weights and gradient accumulation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex

from megatron_ext.config.shape import Shape
from megatron_ext.masks import Batch, visible_keys

UNSCORED = -100


class _Block(nn.Module):
    """Computes one transformer layer.

    Its parameters have the order and layout of a Megatron layer's.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.hidden_size, shape.num_attention_heads
        self.attention_norm = nn.LayerNorm(width)
        self.proj, self.qkv = nn.Linear(width, width), nn.Linear(width, 3 * width)
        self.mlp_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, mask: Any) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (self.heads, 3, -1))
        q, k, v = qkv.permute(3, 0, 2, 1, 4)
        attended: Any
        if isinstance(mask, flex.BlockMask):
            attended = flex.flex_attention(q, k, v, block_mask=mask)
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.mlp_norm(x))))


class PlainGPT(nn.Module):
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        with device:
            self.words = nn.Embedding(shape.padded_vocab_size(), shape.hidden_size)
            self.positions = nn.Embedding(shape.max_position_embeddings, shape.hidden_size)
            self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.num_layers))
            self.final_norm = nn.LayerNorm(shape.hidden_size)
        self._masters = {p: p.detach().clone() for p in self.parameters()}
        self.to(dtype)
        for parameter, master in self._masters.items():
            master.grad = torch.zeros_like(master)
            parameter.register_post_accumulate_grad_hook(self._accumulate)
        self._optimizer = torch.optim.AdamW(self._masters.values(), lr=0.0, fused=True)
        self._optimizer.step()  # so that it holds all of its memory from the start
        for block in self.blocks:
            block.compile(dynamic=False)
        self._head = torch.compile(self._loss, dynamic=False)
        self._block_mask = torch.compile(flex.create_block_mask, dynamic=False)

    @torch.no_grad()
    def copy_weights(self, other: nn.Module) -> None:
        for (parameter, master), source in zip(
            self._masters.items(), other.parameters(), strict=True
        ):
            parameter.copy_(master.copy_(source))

    def step(self, micro_batches: Sequence[Batch]) -> Tensor:
        """Train on batches that are on the device, and return the first one's loss."""
        losses = []
        for batch in micro_batches:
            x, mask = self.words(batch.tokens) + self.positions.weight, self._mask(batch.spans)
            for block in self.blocks:
                x = block(x, mask)
            loss = self._head(x, batch.labels.masked_fill(batch.loss_mask == 0, UNSCORED))
            loss.backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(self._masters.values(), 1.0)
        self._optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(list(self._masters), list(self._masters.values()))
        self._optimizer.zero_grad(set_to_none=False)
        return losses[0]

    def _mask(self, spans: Tensor) -> Any:
        rows, length, _ = spans.shape
        # FlexAttention has no backward pass on a CPU, and gets no tensor cores on a V100.
        if not spans.is_cuda or torch.cuda.get_device_capability(spans.device) < (8, 0):
            return visible_keys(spans, length)[:, None]
        prefix = spans[:, 0, 1].contiguous()

        def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) | (key < prefix[row])

        return self._block_mask(is_visible, rows, None, length, length, device=spans.device)

    def _loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(self.final_norm(x), self.words.weight).flatten(0, 1).float()
        return F.cross_entropy(logits, labels.flatten(), ignore_index=UNSCORED)

    def _accumulate(self, parameter: Any) -> None:
        total: Any = self._masters[parameter].grad
        total.add_(parameter.grad)
        parameter.grad = None
