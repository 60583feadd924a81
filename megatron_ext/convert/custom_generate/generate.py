"""Generate as this model was trained to: transformers runs this under `trust_remote_code=True`.

It needs only torch, safetensors and transformers. `sagpt_generation` in config.json has its
settings. A plain forward pass stays causal, so scoring a text never shows a token its label.

megatron-ext copies this file into an export, as `custom_generate/generate.py`.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.utils import cached_file

DRAFTER_FILE = "custom_generate/drafter.safetensors"
# With one of these, transformers' own loop runs, which writes one token a pass.
ONE_AT_A_TIME = ("return_dict_in_generate", "assistant_model", "cache", "past_key_values")


def generate(inputs: Tensor | None = None, *args: Any, model: Any, **options: Any) -> Any:
    """Take the arguments of `model.generate`, and `drafts=False` to write one token a pass."""
    settings, drafts = model.config.sagpt_generation, options.pop("drafts", True)
    given = options.pop("input_ids", inputs)
    if given is None or args:
        raise ValueError("this model's generate takes input_ids, and all else by keyword")
    ids, mask = _framed(given, options.pop("attention_mask", None), settings)
    run = partial(GenerationMixin.generate, model, ids, attention_mask=mask, **options)
    if model.config.is_encoder_decoder:
        return run()
    is_plain = (_option("num_beams", model, options) or 1) == 1
    is_plain &= all(_option(name, model, options) in (None, False) for name in ONE_AT_A_TIME)
    if settings["block_size"] > 1 and not is_plain:
        raise ValueError(f"a model that writes blocks takes no beams or {', '.join(ONE_AT_A_TIME)}")
    if settings["block_size"] > 1 or (settings["draft_tokens"] and drafts and is_plain):
        result = run(custom_generate=partial(_write_rows, mask, options.get("streamer")))
    else:
        with _reading_prompts(model, ids.shape[1]):
            result = run()
    # The caller finds its own prompt before the new tokens, whatever framed it in between.
    sequences = result if isinstance(result, Tensor) else result.sequences
    prompts = given.repeat_interleave(len(sequences) // len(given), 0).to(sequences.device)
    sequences = torch.cat([prompts, sequences[:, ids.shape[1] :]], 1)
    if isinstance(result, Tensor):
        return sequences
    result.sequences = sequences
    return result


def _option(name: str, model: Any, options: dict[str, Any]) -> Any:
    configs = (options.get("generation_config"), model.generation_config)
    values = (options.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _cache_name(model: Any) -> str:
    """Name the argument for the key-value cache, which transformers 5 has renamed on its way."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _framed(ids: Tensor, mask: Tensor | None, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Put each prompt between the tokens of training, in place of those that the tokenizer adds."""
    (before, after), (added_before, added_after) = settings["frame"], settings["tokenizer_frame"]
    rows, framing = [], set(settings["framing_ids"])  # a prompt with one is framed already
    for row, is_real in zip(ids, torch.ones_like(ids) if mask is None else mask, strict=True):
        text = row[is_real.bool()].tolist()
        if (before, after) != (added_before, added_after) and framing.isdisjoint(text):
            if text[: len(added_before)] == added_before:
                text = text[len(added_before) :]
            if text[len(text) - len(added_after) :] == added_after:
                text = text[: len(text) - len(added_after)]
            text = [*before, *text, *after]
        rows.append([settings["end_token_id"]] * (settings["block_size"] - len(text)) + text)
    width = max(map(len, rows))
    padded = [[0] * (width - len(row)) + row for row in rows]
    is_real = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return ids.new_tensor(padded), ids.new_tensor(is_real)


def _prefix(settings: dict[str, Any], prompt_length: Tensor) -> Tensor:
    """Count the tokens of a prompt that are read in both directions."""
    return prompt_length.clamp(max=settings["longest_prefix"])


def _visible(position: Tensor, prefix: Tensor, block: int) -> Tensor:
    """Count the tokens that a position sees: the prefix, or all up to the end of its block."""
    block_end = prefix + block * ((position - prefix) // block + 1)
    return torch.where(position < prefix, prefix, block_end)


def _additive(is_visible: Tensor, model: Any) -> Tensor:
    """Turn `[b, queries, keys]` into transformers' mask, which must be a float tensor."""
    hidden = torch.finfo(model.dtype).min
    return torch.zeros_like(is_visible, dtype=model.dtype).masked_fill(~is_visible, hidden)[:, None]


@contextlib.contextmanager
def _reading_prompts(model: Any, width: int) -> Iterator[None]:
    """Give the model the mask of training in each pass that reads a part of the prompts."""

    def with_mask(_: Any, args: Any, options: dict[str, Any]) -> Any:
        ids, real = options["input_ids"], options.get("attention_mask")
        cache = options.get(_cache_name(model))
        cached = int(cache.get_seq_length()) if cache is not None else 0
        if cached >= width:
            return None
        if real is None:
            real = ids.new_ones(len(ids), cached + ids.shape[1])
        if not isinstance(real, Tensor) or real.dim() != 2:
            raise ValueError("this model's generate needs the default, dynamic cache")
        position = real.cumsum(1) - 1
        prefix = _prefix(model.config.sagpt_generation, position[:, width - 1 : width] + 1)
        ends = _visible(position[:, cached:], prefix, 1)
        is_visible = (position[:, None] < ends[..., None]) & real[:, None].bool()
        return args, options | {"attention_mask": _additive(is_visible, model)}

    with model.register_forward_pre_hook(with_mask, with_kwargs=True):
        yield


def _write_rows(
    mask: Tensor,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    """Continue each prompt by itself, since each advances at its own pace."""
    rows, repeats = [], len(input_ids) // len(mask)
    for row, is_real in zip(input_ids, mask.repeat_interleave(repeats, 0), strict=True):
        writing = _write(model, row[is_real.bool()])
        logits = next(writing)
        with contextlib.suppress(StopIteration):  # at the end of the context
            while True:
                scores = logits_processor(row[None], logits[None].float())
                is_sampled = generation_config.do_sample
                token = scores.softmax(-1).multinomial(1)[0] if is_sampled else scores.argmax(-1)
                row = torch.cat([row, token])
                if streamer:
                    streamer.put(token.cpu())
                if stopping_criteria(row[None], scores).all():
                    break
                logits = writing.send(token)
        rows.append(row)
    if streamer:
        streamer.end()
    pad = generation_config._pad_token_tensor
    return torch.nn.utils.rnn.pad_sequence(rows, True, 0 if pad is None else int(pad))


def _write(model: Any, tokens: Tensor) -> Any:
    """Yield the logits of each next token, and be sent the token that was picked.

    A pass reads the proposed tokens too. Where a pick equals its proposal, the next logits are
    there already. So the text does not depend on the proposals, whatever picks the tokens.
    """
    settings, cache = model.config.sagpt_generation, DynamicCache()
    block, depth = settings["block_size"], settings["draft_tokens"]
    most = model.config.max_position_embeddings
    prefix, proposals = _prefix(settings, tokens.new_tensor(len(tokens))), tokens[:0]
    while len(tokens) <= most:
        read = len(tokens) - (len(tokens) - int(prefix)) % block  # the last whole block's end
        row = torch.cat([tokens[:read], proposals])[:most]
        anchors = len(row) - read + block
        logits, drafts = _forward(model, cache, row, prefix, anchors)
        for at in range(len(tokens) - read, anchors):
            tokens = torch.cat([tokens, (yield logits[at])])
            is_accepted = block > 1 or torch.equal(tokens[-1:], row[read + at : read + at + 1])
            if not is_accepted or len(tokens) > most:
                break
        if depth:
            cache.crop(len(tokens) - 1 - cache.get_seq_length())
            proposals = drafts[at * depth : (at + 1) * depth].argmax(-1)


def _forward(
    model: Any, cache: Any, row: Tensor, prefix: Tensor, anchors: int
) -> tuple[Tensor, Tensor]:
    """Read the part of `row` that is not cached, with drafts on its last `anchors` positions.

    Return the logits of those positions, and of their drafts.
    """
    settings, cached = model.config.sagpt_generation, cache.get_seq_length()
    depth, drafter = settings["draft_tokens"], _drafter(model)
    positions = torch.arange(cached, len(row), device=row.device)
    ends = _visible(positions, prefix, settings["block_size"])
    inputs = model.get_input_embeddings()(row[cached:])
    if depth:
        depths = torch.arange(1, depth + 1, device=row.device)
        last = model.config.max_position_embeddings - 1
        ahead = (positions[-anchors:, None] + depths).flatten().clamp(max=last)
        positions = torch.cat([positions, ahead])
        ends = torch.cat([ends, ends[-anchors:].repeat_interleave(depth)])
        inputs = torch.cat([inputs, drafter["mask_embeddings"].to(inputs).repeat(anchors, 1)])
    is_visible = torch.arange(cached + len(inputs), device=row.device) < ends[:, None]
    with _adapting(model, drafter, len(row) - cached):
        logits = model(
            inputs_embeds=inputs[None],
            position_ids=positions[None],
            attention_mask=_additive(is_visible[None], model),
            use_cache=True,
            logits_to_keep=anchors * (1 + depth),
            **{_cache_name(model): cache},
        ).logits[0]
    return logits[:anchors], logits[anchors:]


def _drafter(model: Any) -> dict[str, Tensor]:
    """Return the drafter's weights, which are read once."""
    if not model.config.sagpt_generation["draft_tokens"]:
        return {}
    if not hasattr(model, "sagpt_drafter"):
        revision = getattr(model.config, "_commit_hash", None)
        path = cached_file(model.name_or_path, DRAFTER_FILE, revision=revision)
        model.sagpt_drafter = load_file(str(path))
    stored = model.sagpt_drafter.items()
    model.sagpt_drafter = {name: each.to(model.device, model.dtype) for name, each in stored}
    return model.sagpt_drafter


@contextlib.contextmanager
def _adapting(model: Any, drafter: dict[str, Tensor], first: int) -> Iterator[None]:
    """Add each adapter to its linear layer, at the positions from `first` on."""

    def add(name: str, _: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        down, up = (drafter[f"{name}.{part}"].to(output.device) for part in ("down", "up"))
        output[:, first:] += inputs[0][:, first:] @ down.T @ up.T

    with contextlib.ExitStack() as hooks:
        for name in (key.removesuffix(".up") for key in drafter if key.endswith(".up")):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(add, name)))
        yield
