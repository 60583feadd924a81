"""Saving a model from a program of one's own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.origin import write_origin
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.stock_settings import foreign_settings
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.build import activation_fields
from megatron_ext.models.load import load_tokenizer
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.files import new_folder


def save_model(
    model: torch.nn.Module, path: str | Path, *, tokenizer: Tokenizer | str | Path | None = None
) -> None:
    """Write a new folder that `load_model`, `--pretrained-checkpoint` and every command take.

    It holds the weights, `model.objective`, and `tokenizer`, which is a result of `load_tokenizer`
    or a path for it. Collective: under torchrun every rank calls it, and writes its own shards.
    """
    with ExitStack() as stack:
        inner = _together(lambda: _savable(model))
        ours = _together(lambda: _tokenizer_for(inner, tokenizer))
        staging = _on_first_rank(lambda: stack.enter_context(_new_folder(Path(path))))
        write_tensors(staging, model_shards(inner))

        def commit() -> None:
            describe_weights(staging, inner, ours)
            stack.close()

        _on_first_rank(commit)


def describe_weights(folder: Path, model: Any, tokenizer: Tokenizer | None) -> None:
    """Add the tokenizer and the manifest to a folder that holds the model's tensors."""
    if tokenizer:
        tokenizer.save(folder)
    write_origin(folder, model.origin)
    end_token_id = tokenizer.eod_id if tokenizer else model.end_token_id
    write_manifest(folder, Manifest(model.shape, model.objective, end_token_id))


def _savable(wrapped: torch.nn.Module) -> Any:
    """Find the model inside DDP or `torch.compile`, and refuse one that would not load as it is."""
    model = next((each for each in wrapped.modules() if isinstance(each, Architecture)), None)
    if model is None:
        raise UsageError("save_model takes a model from build_model or load_model")
    if model.device.type == "meta":
        raise UsageError("a model on the meta device has no weights to save")
    if changed := sorted(dict(model.named_parameters()).keys() ^ model.placements.keys()):
        raise UsageError(
            f"the parameter {changed[0]} was added or removed after the model was built: "
            "merge adapters into the weights first, or use torch.save(model.state_dict(), ...)"
        )
    if lost := _unrecorded_options(model):
        raise UsageError(
            f"a checkpoint cannot record {', '.join(lost)}, so it would load as another model: "
            "use torch.save(model.state_dict(), ...)"
        )
    return model


def _unrecorded_options(model: Any) -> list[str]:
    """List the options of `build_model` that change the function, and that the shape lacks."""
    config = vars(model.config)
    usual = activation_fields(model.shape) | {"layernorm_zero_centered_gamma": False}
    if not model.shape.swiglu:  # fused GELU is the tanh form
        usual["bias_activation_fusion"] = False
    return foreign_settings(config) + [name for name in usual if config[name] != usual[name]]


def _tokenizer_for(model: Any, given: Tokenizer | str | Path | None) -> Tokenizer | None:
    tokenizer = load_tokenizer(given) if isinstance(given, str | Path) else given
    if not isinstance(tokenizer, Tokenizer | None):
        raise UsageError(
            f"tokenizer is a {type(given).__name__}: save it to a folder, and pass that folder"
        )
    if tokenizer and tokenizer.vocab_size > model.shape.vocab_size:
        raise UsageError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only "
            f"{model.shape.vocab_size}: pass the tokenizer that it was trained with"
        )
    return tokenizer


def _new_folder(path: Path) -> Any:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not empty: save to a new folder")
    return new_folder(path)


def _together[T](work: Callable[[], T]) -> T:
    """Run `work` on every rank, and raise one rank's mistake on all, so that none hangs."""
    result: Any = None
    mistakes: list[Any] = [None] * (dist.get_world_size() if dist.is_initialized() else 1)
    try:
        result = work()
    except (UsageError, OSError) as error:
        mistakes = [describe(error)] * len(mistakes)
    if len(mistakes) > 1:
        dist.all_gather_object(mistakes, mistakes[0])
    if first := next(filter(None, mistakes), None):
        raise UsageError(first)
    return result


def _on_first_rank(work: Callable[[], Any]) -> Any:
    result = [_together(work if dist.get_rank() == 0 else lambda: None)]
    dist.broadcast_object_list(result, src=0)
    return result[0]
