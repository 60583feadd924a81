"""Run a forward pass through all of a model's pipeline stages, one after the other."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.models.architecture import Architecture


def pipeline_forward(
    model: Architecture, tokens: torch.Tensor, *inputs: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Run the model's stages in turn, and return the last one's result in fp32. Collective.

    All ranks must give the same inputs, and all get the result.
    """
    stages = model.pg_collection.pp
    rows, length = tokens.shape
    if not model.pre_process:
        shape = [length, rows, model.config.hidden_size]
        if model.any_length:
            sent = torch.empty(3, dtype=torch.int64, device=model.device)
            dist.recv(sent, group=stages, group_src=stages.rank() - 1)
            shape = sent.tolist()
        hidden = torch.empty(shape, dtype=model.config.params_dtype, device=model.device)
        dist.recv(hidden, group=stages, group_src=stages.rank() - 1)
        model.set_input_tensor(hidden)
    result = model(tokens, *inputs, **options)
    if not model.post_process:
        if model.any_length:
            sent = torch.tensor(result.shape, device=model.device)
            dist.send(sent, group=stages, group_dst=stages.rank() + 1)
        dist.send(result.contiguous(), group=stages, group_dst=stages.rank() + 1)
        logits = (options.get("last_positions", length), model.vocab_size)
        result = result.new_empty(rows, *((length,) if "labels" in options else logits))
    result = result.float().contiguous()
    if stages.size() > 1:
        dist.broadcast(result, group=stages, group_src=stages.size() - 1)
    return result


def broadcast_tokens(model: Architecture, drawn: torch.Tensor) -> torch.Tensor:
    """Give all ranks of the model its first rank's sampled tokens, so that they stay in step."""
    if model.pg_collection.mp.size() > 1:
        drawn = drawn.to(model.device).contiguous()
        dist.broadcast(drawn, group=model.pg_collection.mp, group_src=0)
    return drawn
