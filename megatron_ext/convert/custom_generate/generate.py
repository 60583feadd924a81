"""Generate as this model was trained to: transformers runs this under `trust_remote_code=True`.

It needs only torch, safetensors and transformers. `sagpt_generation` in config.json has its
settings. transformers' own loop picks the tokens, and this file supplies the logits. A plain
forward pass stays causal, so scoring a text never shows a token its label.

megatron-ext copies this file into an export, as `custom_generate/generate.py`.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

DRAFTER_FILE = "custom_generate/drafter.safetensors"
# These options never reach the model, or make no difference to its text.
ALWAYS = """max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings
    do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff length_penalty
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids renormalize_logits forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias
    watermarking_config num_return_sequences output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id eos_token_id decoder_start_token_id use_cache disable_compile
    generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn streamer
    tokenizer trust_remote_code transformers_version"""
# These need a model that writes one token a pass. All other options are refused.
ONE_AT_A_TIME = """num_beams output_attentions output_hidden_states cache past_key_values
    assistant_model assistant_tokenizer num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold assistant_lookbehind target_lookbehind prompt_lookup_num_tokens
    max_matching_ngram_size token_type_ids logits_to_keep synced_gpus"""
NEUTRAL = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "cache_implementation": "dynamic",
}


def generate(inputs: Tensor | None = None, *args: Any, model: Any, **options: Any) -> Any:
    """Take the arguments of `model.generate`, and `drafts`: by default for one row on a GPU."""
    settings, drafts = model.config.sagpt_generation, options.pop("drafts", None)
    given = options.pop("input_ids", inputs)
    if given is None or args:
        raise ValueError("this model's generate takes input_ids, and all else by keyword")
    ids, mask = _framed(model, given, options.pop("attention_mask", None), options)
    if model.config.is_encoder_decoder:
        return GenerationMixin.generate(model, ids, attention_mask=mask, **options)
    needs_one_at_a_time = _check_options(model, options)
    for name in ("max_length", "min_length"):  # they count the caller's prompt
        if _option(name, model, options) and ids.shape != given.shape:
            options[name] = max(0, _option(name, model, options) + ids.shape[1] - given.shape[1])
    if drafts is None:  # elsewhere they cost more than they save
        drafts = len(ids) == 1 and model.device.type == "cuda" and not needs_one_at_a_time
    forward: Callable[..., Any] = partial(_reading_prompts, model, ids.shape[1])
    if settings["block_size"] > 1 or (settings["draft_tokens"] and drafts):
        if needs_one_at_a_time:
            raise ValueError(f"{needs_one_at_a_time[0]} cannot be used with blocks or drafts")
        forward = rows = _Rows(model, mask)
        criteria = [*(options.get("stopping_criteria") or ()), rows.is_full]
        options |= {"stopping_criteria": StoppingCriteriaList(criteria), "use_cache": False}
    result = GenerationMixin.generate(_with(model, forward), ids, attention_mask=mask, **options)
    # The caller finds its own prompt before the new tokens, whatever framed it in between.
    sequences = result if isinstance(result, Tensor) else result.sequences
    prompts = given.repeat_interleave(len(sequences) // len(given), 0).to(sequences.device)
    sequences = torch.cat([prompts, sequences[:, ids.shape[1] :]], 1)
    if isinstance(result, Tensor):
        return sequences
    result.sequences = sequences
    return result


def _check_options(model: Any, options: dict[str, Any]) -> list[str]:
    """Refuse what could give another text, and list the options that need one token a pass."""
    if model.config._attn_implementation not in ("eager", "sdpa"):
        raise ValueError("this model's mask needs attn_implementation 'sdpa' or 'eager'")
    # From transformers 5 on, a new config holds None, and the defaults are filled in later.
    defaults: Any = getattr(GenerationConfig, "_get_default_generation_params", dict)()
    usual, found = vars(GenerationConfig()) | defaults, []
    for name in {**usual, **options}:
        value = _option(name, model, options)
        is_neutral = not isinstance(value, Tensor) and value in (usual.get(name), NEUTRAL.get(name))
        is_off = value is None or value is False or is_neutral
        if is_off or name[0] == "_" or name in ALWAYS.split():
            continue
        if name not in ONE_AT_A_TIME.split():
            raise ValueError(f"this model's generate does not support {name}")
        if name in ("cache", "past_key_values"):
            has_prefix = model.config.sagpt_generation["longest_prefix"] > 1
            if type(value) is not DynamicCache or (has_prefix and value.get_seq_length()):
                raise ValueError(
                    f"{name} must be an empty DynamicCache: this model reads a prompt in both "
                    "directions, so the cache of an earlier turn does not hold for a longer one"
                )
        found.append(name)
    return found


def _with(model: Any, forward: Callable[..., Any]) -> Any:
    """Return a shallow copy of the model with another forward pass, and without its hooks."""
    twin = copy.copy(model)
    vars(twin).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    twin.forward = wraps(model.forward)(lambda **inputs: forward(**inputs))
    return twin


def _option(name: str, model: Any, options: dict[str, Any]) -> Any:
    configs = (options.get("generation_config"), model.generation_config)
    values = (options.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _cache_name(model: Any) -> str:
    """Name the argument for the key-value cache, which transformers 5 has renamed on its way."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _framed(
    model: Any, ids: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Put each prompt between the tokens of training, in place of those that the tokenizer adds."""
    settings = model.config.sagpt_generation
    (before, after), (added_before, added_after) = settings["frame"], settings["tokenizer_frame"]
    pad, ends = (_option(f"{name}_token_id", model, options) for name in ("pad", "eos"))
    if mask is None:  # as transformers infers it
        is_distinct = pad is not None and pad not in torch.as_tensor(-1 if ends is None else ends)
        mask = ids != pad if is_distinct else torch.ones_like(ids)
    rows, framing = [], set(settings["framing_ids"])  # a prompt with one is framed already
    for row, is_real in zip(ids, mask, strict=True):
        text = row[is_real.bool()].tolist()
        if (before, after) != (added_before, added_after) and framing.isdisjoint(text):
            if text[: len(added_before)] == added_before:
                text = text[len(added_before) :]
            if text[len(text) - len(added_after) :] == added_after:
                text = text[: len(text) - len(added_after)]
            text = [*before, *text, *after]
        rows.append([settings["end_token_id"]] * (settings["block_size"] - len(text)) + text)
    width = max(map(len, rows))
    padded = [[int(pad or 0)] * (width - len(row)) + row for row in rows]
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


def _reading_prompts(model: Any, width: int, **inputs: Any) -> Any:
    """Run the model, under the mask of training if the pass reads a part of the prompts."""
    ids, real, cache = (inputs.get(x) for x in ("input_ids", "attention_mask", _cache_name(model)))
    cached = int(cache.get_seq_length()) if cache is not None else 0
    if ids is None or cached >= width:
        return model(**inputs)
    if real is None:
        real = ids.new_ones(len(ids), cached + ids.shape[1])
    position = real.cumsum(1) - 1
    prefix = _prefix(model.config.sagpt_generation, position[:, width - 1 : width] + 1)
    ends = _visible(position[:, cached:], prefix, 1)
    is_visible = (position[:, None] < ends[..., None]) & real[:, None].bool()
    return model(**inputs | {"attention_mask": _additive(is_visible, model)})


class _Rows:
    """Stands for a forward pass. It gives each row's next logits from that row's own `_write`."""

    def __init__(self, model: Any, mask: Tensor) -> None:
        self._model, self._mask = model, mask.bool()
        self._writers: list[Any] = []
        self._logits: list[Tensor] = []

    def __call__(self, input_ids: Tensor, **_: Any) -> Any:
        if not self._writers:
            self._mask = self._mask.repeat_interleave(len(input_ids) // len(self._mask), 0)
            prompts = (row[real] for row, real in zip(input_ids, self._mask, strict=True))
            self._writers = [_write(self._model, prompt) for prompt in prompts]
            self._logits = list(map(next, self._writers))
        else:
            for index, writer in enumerate(self._writers):
                with contextlib.suppress(StopIteration):  # the row has filled the context
                    self._logits[index] = writer.send(input_ids[index, -1:])
        return CausalLMOutputWithPast(logits=torch.stack(self._logits)[:, None])

    def is_full(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        lengths = input_ids.shape[1] - (~self._mask).sum(1)
        return lengths > self._model.config.max_position_embeddings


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
