"""Describe what each training framework keeps in memory, and how it communicates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple


class StateBytes(NamedTuple):
    """These are the bytes that training keeps for each parameter, beside the weight itself."""

    gradient: int
    optimizer: int  # master weights, Adam's moments, and fp32 gradients where those are kept
    update: int  # held only during the update, when the activations are gone
    reduced: int  # a gradient on the wire


@dataclass(frozen=True)
class Framework:
    name: str
    state: Mapping[str, StateBytes]  # by dtype
    fully_sharded_state: Mapping[str, StateBytes]
    fragmentation: float  # cache that the allocator cannot give back, over what is allocated
    engine: str | None = None  # this package's `--engine`: then the layers and kernels are ours
    overlaps_gradients: bool = False  # full sharding always prefetches
    overlaps_tensor_parallel: bool = False
    fused_attention: bool = False  # keeps no [s, s] scores, unless a run says otherwise
    dropout: bool = True
    scored_share: float = 1.0  # of positions, on average
    visible_share: float = 0.5  # of query-key pairs, which a fused kernel alone exploits
    pipeline_before_data: bool = False  # the order of ranks after tensor parallelism
    splits_transfers: bool = True  # over the tensor-parallel ranks, without sequence parallelism
    embeddings_take_layer_slots: bool = False
    offloads_checkpoints: bool = False
    gathers_by_tensor: bool = False  # not by layer, and in a ring that uses one adapter
    gradient_buckets: int = 1  # whole layers' gradients that await their reduce-scatter


ADAM_MOMENTS, ADAM_SCRATCH = 8, 4  # bytes a parameter; only an unfused Adam on a GPU has scratch
FP32 = StateBytes(4, 8, 4, 4)
MIXED = StateBytes(4, 12, 0, 4)
ZERO_3 = {"fp32": FP32, "fp16": StateBytes(4, 12, 0, 2), "bf16": StateBytes(4, 12, 0, 2)}
# Megatron-FSDP accumulates in fp32 and sends fp16 as it is.
MEGATRON_FSDP = {"fp32": FP32, "fp16": StateBytes(4, 12, 4, 2), "bf16": StateBytes(4, 12, 4, 4)}

OURS = Framework(
    "megatron-ext",
    {"fp32": FP32, "fp16": StateBytes(2, 12, 8, 2), "bf16": StateBytes(4, 12, 4, 4)},
    MEGATRON_FSDP,
    fragmentation=0.12,
    engine="megatron",
    overlaps_gradients=True,
    fused_attention=True,
    dropout=False,
    scored_share=1 / 2,  # under a uniform prefix
    visible_share=2 / 3,
    pipeline_before_data=True,
    splits_transfers=False,
    gradient_buckets=3,
)
# As of 2021 and 2022: fp32 gradients stay allocated, and the fp16 ones are flattened into a copy.
MEGATRON_LM = Framework(
    "Megatron-LM",
    {"fp32": FP32, "fp16": StateBytes(2, 16, 2, 2), "bf16": MIXED},
    ZERO_3,
    fragmentation=0.04,
)
MEGATRON_CORE = Framework(
    "Megatron-Core",
    {"fp32": FP32, "fp16": MIXED, "bf16": MIXED},
    MEGATRON_FSDP,
    fragmentation=0.04,
    overlaps_gradients=True,
    overlaps_tensor_parallel=True,
    fused_attention=True,
    dropout=False,
)
# In fp16 the update flattens fp32 copies of the gradients. bf16 keeps 16- and 32-bit gradients.
MEGATRON_DEEPSPEED = Framework(
    "Megatron-DeepSpeed",
    {"fp32": FP32, "fp16": StateBytes(2, 12, 7, 2), "bf16": StateBytes(6, 12, 0, 4)},
    ZERO_3,
    fragmentation=0.15,
    embeddings_take_layer_slots=True,
)
DEEPSPEED_ZERO = replace(
    MEGATRON_DEEPSPEED,
    name="Megatron-LM + DeepSpeed ZeRO",
    fragmentation=0.04,
    offloads_checkpoints=True,
    gathers_by_tensor=True,
)
# Our model and kernels, with ZeRO's bytes and traffic.
OURS_UNDER_ZERO = replace(
    OURS,
    name="megatron-ext + DeepSpeed",
    engine="deepspeed",
    state=MEGATRON_DEEPSPEED.state,
    fully_sharded_state=ZERO_3,
    overlaps_gradients=False,
    gathers_by_tensor=True,
    gradient_buckets=1,
)
ENGINES = {"megatron": OURS, "deepspeed": OURS_UNDER_ZERO}
FRAMEWORKS = (OURS, OURS_UNDER_ZERO, MEGATRON_LM, MEGATRON_CORE, MEGATRON_DEEPSPEED, DEEPSPEED_ZERO)


def find_framework(name: str) -> Framework | None:
    """Look up a framework by name, ignoring case, punctuation and version numbers."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalpha, text.lower()))

    return next((known for known in FRAMEWORKS if letters(known.name) == letters(name)), None)
