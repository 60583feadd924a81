"""A plan checks a micro-batch's spans and sends them to the device once, for all layers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from megatron_ext.ops.spans import check_span_layout, check_spans, checked_spans

PLANS_KEPT = 16  # for callers whose spans are not frozen


class SpanPlan:
    """A plan holds spans on the host and the device, and caches what kernels derive from them."""

    def __init__(self, host_spans: torch.Tensor, keys: int, device: torch.device) -> None:
        self.host_spans = host_spans
        self.keys = keys
        self.device = device
        self._derived: dict[tuple[Any, ...], Any] = {}

    def derive[T](self, build: Callable[..., T], *options: Any) -> T:
        """Return `build(self, *options)`, computed for the first layer and kept for the others."""
        if torch.compiler.is_compiling():
            return build(self, *options)
        if (build, *options) not in self._derived:
            # What is built during inference may be saved for a backward pass later.
            with torch.inference_mode(False):
                self._derived[build, *options] = build(self, *options)
        return self._derived[build, *options]

    @property
    def spans(self) -> torch.Tensor:
        """Return the spans on the device."""
        return self.derive(_device_spans)


def _device_spans(plan: SpanPlan) -> torch.Tensor:
    return send(plan.host_spans, plan.device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for the work queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu" and not torch.compiler.is_compiling():
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# Megatron hands each layer the mask as a tensor and detaches it for recomputation. Its storage is
# what survives that trip, and it lives exactly as long as the micro-batch does.
_plans_of_frozen: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, SpanPlan]]
_plans_of_frozen = weakref.WeakKeyDictionary()
_attached: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[str, torch.Tensor]]
_attached = weakref.WeakKeyDictionary()


def freeze(spans: torch.Tensor) -> torch.Tensor:
    """Copy spans to the host, so that their plan is found by identity. Never change the copy."""
    if torch.compiler.is_compiling():
        return spans.to("cpu", copy=True)
    if spans.untyped_storage() not in _plans_of_frozen:
        spans = on_host(spans).clone(memory_format=torch.contiguous_format)
        _plans_of_frozen[spans.untyped_storage()] = {}
    return spans


def attached(frozen: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors on the device that travel to every layer with these frozen spans."""
    return _attached.setdefault(frozen.untyped_storage(), {})


def device_tensors(frozen: torch.Tensor, beside: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return all that self-attention layers read on the device of `beside` for these spans."""
    return {"spans": _self_attention_plan(frozen, beside.device).spans} | attached(frozen)


def stand_in(frozen: torch.Tensor, tensors: dict[str, torch.Tensor], keys: int = 0) -> torch.Tensor:
    """Return new frozen spans whose `device_tensors` are these, as a CUDA graph needs them."""
    spans = freeze(frozen.clone())
    attached(spans).update(tensors)
    plan = _self_attention_plan(spans, tensors["spans"].device, keys)
    plan._derived[(_device_spans,)] = tensors["spans"]
    return spans


def _self_attention_plan(frozen: torch.Tensor, device: torch.device, keys: int = 0) -> SpanPlan:
    rows, queries, _ = frozen.shape
    return _frozen_plan(frozen, (rows, queries, keys or queries), device)


def plan_spans(spans: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> SpanPlan:
    """Find or make the plan of these spans: by identity if they are frozen, and else by content."""
    sizes = (q.shape[0], q.shape[2], k.shape[2])
    check_span_layout(spans, *sizes[:2])
    if torch.compiler.is_compiling():
        return SpanPlan(checked_spans(spans.cpu(), *sizes), sizes[2], q.device)
    if spans.untyped_storage() not in _plans_of_frozen:
        return _plan_of_content(on_host(spans).numpy().tobytes(), sizes, q.device)
    return _frozen_plan(spans, sizes, q.device)


def _frozen_plan(
    spans: torch.Tensor, sizes: tuple[int, int, int], device: torch.device
) -> SpanPlan:
    plans = _plans_of_frozen[spans.untyped_storage()]
    view = (spans.storage_offset(), spans.stride(), sizes, device)
    if view not in plans:
        with torch.inference_mode(False):
            plans[view] = _checked_plan(spans.clone(), sizes, device)
    return plans[view]


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan_of_content(content: bytes, sizes: tuple[int, int, int], device: torch.device) -> SpanPlan:
    with torch.inference_mode(False):
        spans = torch.empty(*sizes[:2], 2, dtype=torch.int32)
        if content:
            spans.view(-1).copy_(torch.frombuffer(bytearray(content), dtype=torch.int32))
    return _checked_plan(spans, sizes, device)


def _checked_plan(
    spans: torch.Tensor, sizes: tuple[int, int, int], device: torch.device
) -> SpanPlan:
    check_spans(spans, *sizes)
    return SpanPlan(spans.contiguous(), sizes[2], device)


def on_host(spans: torch.Tensor) -> torch.Tensor:
    """Return the spans on the host. Those on a device are fetched once, and not for each layer."""
    if spans.device.type == "cpu" or spans.is_inference():
        return spans.cpu()
    version, copy = getattr(spans, "_host_copy", (None, None))
    if copy is None or version != spans._version:
        copy = spans.cpu()
        spans._host_copy = (spans._version, copy)  # type: ignore[attr-defined]
    return copy
