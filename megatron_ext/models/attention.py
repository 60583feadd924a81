"""The module for Megatron's `core_attention` slot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import MegatronModule, TransformerConfig

from megatron_ext.masks import causal_spans
from megatron_ext.ops import attention
from megatron_ext.ops.plan import send


class CacheSlots(NamedTuple):
    """Slots say where a pass's keys and values go, when each row is at a place of its own."""

    columns: torch.Tensor  # [kept, b]; later positions of the pass, such as drafts, are not kept
    rows: torch.Tensor  # [b]
    length: int  # the columns that attention is then given

    @classmethod
    def assign(
        cls,
        caches: Sequence[KeyValueCache],
        columns: torch.Tensor,
        length: int,
        device: torch.device,
    ) -> None:
        """Direct the next pass of all layers to `columns`, which is `[b, kept]`."""
        slots = cls(send(columns.T, device), torch.arange(len(columns), device=device), length)
        for cache in caches:
            cache.slots = slots


class KeyValueCache:
    """One layer's keys and values, `[capacity, b, heads, head_dim]`, with room for `rows` rows.

    It is filled from the front, unless it has been given `slots`.
    """

    def __init__(self, capacity: int, rows: int = 0) -> None:
        self.capacity, self._rows = capacity, rows
        self.length = 0
        self.slots: CacheSlots | None = None
        self._store: torch.Tensor | None = None

    def extend(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._store is None:
            # Kernels multiply hidden values by 0, so unwritten columns must be finite.
            _, batch, heads, width = key.shape
            by_head = key.new_zeros(2, max(batch, self._rows), heads, self.capacity, width)
            self._store = by_head.permute(0, 3, 1, 2, 4)
        if self.slots is None:
            new = slice(self.length, self.length + len(key))
            self._store[0, new], self._store[1, new] = key, value
            self.length = new.stop
        else:
            columns, rows, self.length = self.slots
            self._store[0, columns, rows] = key[: len(columns)]
            self._store[1, columns, rows] = value[: len(columns)]
        return tuple(each[:, : key.shape[1]] for each in self.held())  # type: ignore[return-value]

    def cleared(self) -> KeyValueCache:
        if self._store is not None:
            self._store.zero_()
        return self

    def held(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._store is not None
        return self._store[0, : self.length], self._store[1, : self.length]


class SpanAttention(MegatronModule):
    """Attention that takes spans where Megatron's takes a dense mask. `None` means causal.

    Under sequence parallelism the caller forks the RNG tracker, as `TransformerBlock` does for
    Megatron's own attention. Otherwise all tensor-parallel ranks would drop the same weights.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *,
        softmax_scale: float | None = None,
        kernel: str = "auto",
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.scale = softmax_scale
        self.kernel = kernel
        self.cache: KeyValueCache | None = None

    def forward(
        self,
        query: torch.Tensor,  # [s, b, heads, head_dim]
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> torch.Tensor:  # [s, b, heads * head_dim]
        if attention_bias is not None or packed_seq_params is not None:
            raise ValueError("attention_bias and packed_seq_params cannot be combined with spans")
        if self.cache is not None:
            key, value = self.cache.extend(key, value)
        spans = attention_mask
        if spans is None:
            spans = causal_spans(query.shape[1], len(key))[:, len(key) - len(query) :]
        return self.attend(query, key, value, spans)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        spans: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        dropout_p = self.config.attention_dropout if self.training else 0.0
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        with get_cuda_rng_tracker().fork() if dropout_p and self._forks_rng() else nullcontext():
            out = attention(
                q, k, v, spans, scale=self.scale, dropout_p=dropout_p, kernel=self.kernel, bias=bias
            )
        return out.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _forks_rng(self) -> bool:
        """Tell whether to switch to this rank's own random state, since it has its own heads.

        Under sequence parallelism `TransformerBlock` has switched already. Recomputation restores
        that state as the current one, so a second fork would draw other masks from a stale copy.
        """
        if self.config.sequence_parallel:
            return False
        return self.config.tensor_model_parallel_size > 1 or not torch.compiler.is_compiling()


def use_kernel(model: torch.nn.Module, name: str) -> None:
    for module in model.modules():
        if isinstance(module, SpanAttention):
            module.kernel = name
