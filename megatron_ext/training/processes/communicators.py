"""Creating the communicators that a step uses, while the GPU's memory is still free.

torch creates a group's NCCL communicator at its first use, and NCCL allocates buffers as it first
connects two ranks. It cannot take them from torch's cache, which fills the GPU during a step.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch.distributed import distributed_c10d

from megatron_ext.config.engines import ENGINES
from megatron_ext.config.flags import Flags
from megatron_ext.config.layout import Layout
from megatron_ext.optimizers.base import optimizer_kinds


def create_communicator(group: Any, device: torch.device) -> None:
    """Run a group's first collectives. Of these two, NCCL connects a tree and a ring."""
    values = torch.zeros(group.size(), device=device)
    dist.all_reduce(values, group=group)
    dist.all_gather(list(values.split(1)), values.new_zeros(1), group=group)


def create_communicators(flags: Flags, layout: Layout, config: Any, device: torch.device) -> None:
    """Use each group and each pipeline link that a step will use. Collective.

    `config` is Megatron's `TransformerConfig`.
    """
    names = _groups_in_use(flags, layout)
    for group in distributed_c10d._world.pg_map:  # in order of creation, so no two ranks deadlock
        if group.group_desc in names:
            create_communicator(group, device)
        is_context = group.group_desc == "CONTEXT_PARALLEL_GROUP" and layout.cp > 1
        if is_context or group.group_desc in optimizer_kinds()[flags.optimizer].all_to_all_groups:
            sent = torch.zeros(group.size(), device=device)  # this connects every pair
            dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    if layout.pp > 1:
        _connect_stages(config, device)


def _groups_in_use(flags: Flags, layout: Layout) -> set[str]:
    """Name the groups as Megatron does. It has twenty more, whose buffers would be wasted."""
    is_megatron = ENGINES[flags.engine].has_megatrons_buffers
    is_used = {
        "MODEL_PARALLEL_GROUP": True,
        "TENSOR_MODEL_PARALLEL_GROUP": True,
        "CONTEXT_PARALLEL_GROUP": layout.cp > 1,
        "PIPELINE_MODEL_PARALLEL_GROUP": layout.pp > 1,
        "EMBEDDING_GROUP": layout.pp > 1,
        "DATA_PARALLEL_GROUP": not is_megatron,
        "DATA_PARALLEL_GROUP_WITH_CP": True,  # under DeepSpeed, for validation
        "DATA_PARALLEL_GROUP_WITH_CP_AG": is_megatron,  # exists only where a flag asks for it
        "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": is_megatron and layout.sharding != "none",
        "EXPERT_DATA_PARALLEL_GROUP": flags.log_params_norm,  # also without experts
        "EXPERT_GTP_WEIGHT_REMAT_GROUP": flags.log_params_norm,
    }
    own = optimizer_kinds()[flags.optimizer].process_groups
    return {name for name in is_used if is_used[name]} | set(own)


def _connect_stages(config: Any, device: torch.device) -> None:
    """Send one value forward and one backward, through the schedule's own calls.

    Batched exchanges use the pipeline group's communicator. Overlapped ones are not batched, and
    torch gives each pair of ranks one more, in the world's group too where there are two stages.
    """
    link = P2PCommunicator(parallel_state.get_pipeline_model_parallel_group(), config)
    is_ring = config.virtual_pipeline_model_parallel_size is not None
    has_previous = is_ring or not link.is_pp_first_stage
    has_next = is_ring or not link.is_pp_last_stage
    value = torch.zeros(1, 1, 1, dtype=config.pipeline_dtype, device=device)
    link.send_forward_recv_forward(value if has_next else None, has_previous, value.shape)
    link.send_backward_recv_backward(value if has_previous else None, has_next, value.shape)
