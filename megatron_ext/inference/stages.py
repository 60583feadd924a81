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
    result = _run_stage(model, tokens, *inputs, **options)
    if not model.post_process:
        rows, length = tokens.shape
        logits = (options.get("last_positions", length), model.vocab_size)
        result = result.new_empty(rows, *((length,) if "labels" in options else logits))
    return _from_last_stage(model, result)


def pipeline_hidden(
    model: Architecture, tokens: torch.Tensor, *inputs: torch.Tensor
) -> torch.Tensor:
    """Run a decoder's layers, and return the states `[s, b, h]` for `logits_of`. Collective."""
    if model.config.sequence_parallel:
        raise ValueError("drafts cannot be read from a model with sequence_parallel")
    return _run_stage(model, tokens, *inputs, output_processor=_hidden_states)


def _hidden_states(hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    return hidden_states


def logits_of(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Return fp32 logits `[m, n, padded vocabulary]` on every rank. Collective."""
    if not model.post_process:
        return _from_last_stage(model, hidden.new_empty(*hidden.shape[:2], model.vocab_size))
    is_tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if is_tied else None
    logits, _bias = model.output_layer(hidden, weight, runtime_gather_output=True)
    return _from_last_stage(model, model._scale_logits(logits))


def _run_stage(
    model: Architecture, tokens: torch.Tensor, *inputs: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Receive this stage's input, run it, and send its output on."""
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
    return result


def _from_last_stage(model: Architecture, result: torch.Tensor) -> torch.Tensor:
    stages = model.pg_collection.pp
    result = result.float().contiguous()
    if stages.size() > 1:
        dist.broadcast(result, group=stages, group_src=stages.size() - 1)
    return result


def broadcast_tokens(model: Architecture, drawn: torch.Tensor) -> torch.Tensor:
    """Give all ranks of the model its first rank's sampled tokens, so that they stay in step."""
    if model.pg_collection.mp.size() > 1:
        drawn = drawn.contiguous()
        dist.broadcast(drawn, group=model.pg_collection.mp, group_src=0)
    return drawn
