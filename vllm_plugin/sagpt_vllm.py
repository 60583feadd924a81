"""Lets vLLM read the prompts of a megatron-ext export in both directions, as it was trained to.

Attention loses its causal mask, so all tokens that are scheduled together see each other. The
scheduler therefore takes a prefix whole, and every later token by itself. That also holds when it
computes a pre-empted request again. A model without `sagpt_generation` is left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

TESTED_VERSIONS = ("0.36.0",)  # it wraps methods that vLLM does not promise to keep
FORMAT_VERSION = 1  # of `sagpt_generation` in config.json


@functools.cache  # vLLM may call a plugin several times in one process
def register() -> None:
    import vllm

    if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
        raise RuntimeError(
            f"sagpt-vllm was tested with vLLM {', '.join(TESTED_VERSIONS)}, and this is "
            f"{vllm.__version__}: install that version, or `pip uninstall sagpt-vllm`"
        )
    from vllm.config import VllmConfig
    from vllm.entrypoints.generate.beam_search import offline, online
    from vllm.model_executor.layers.attention import Attention
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.async_llm import AsyncLLM

    _wrap(VllmConfig, "try_verify_and_update_config", _configure)
    _wrap(Attention, "__init__", _without_causal_mask)
    _wrap(Scheduler, "_clip_prefill_chunk_end", _prefix_or_one_token)
    _wrap(SamplingParams, "verify", _refuse_prompt_logprobs)
    # These two send a request's own answer back as a part of its prompt.
    for mixin in (offline.BeamSearchOfflineMixin, online.BeamSearchOnlineMixin):
        _wrap(mixin, "beam_search", functools.partial(_refuse, "beam search"))
    _wrap(AsyncLLM, "_validate_resumable_request", functools.partial(_refuse, "streamed input"))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which gets the original before the other arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def _settings(model_config: Any) -> dict[str, Any] | None:
    """Return the export's rules for prompts, or None unless it reads them in both directions."""
    settings = getattr(getattr(model_config, "hf_config", None), "sagpt_generation", None)
    if settings and settings["format_version"] > FORMAT_VERSION:
        raise ValueError("this export is of a later megatron-ext: upgrade sagpt-vllm")
    return settings if settings and settings["longest_prefix"] > 1 else None


def _configure(original: Any, config: Any) -> None:
    original(config)
    if not (settings := _settings(config.model_config)):
        return
    cache, parallel, scheduler = (
        config.cache_config,
        config.parallel_config,
        config.scheduler_config,
    )
    context = config.model_config.max_model_len
    shares = (parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size)
    refused = {
        "that writes blocks of several tokens": settings["block_size"] > 1,
        "whose prompts need other tokens around them than its tokenizer adds": (
            settings["frame"] != settings["tokenizer_frame"]
        ),
        "with speculative decoding": config.speculative_config,
        "with a KV connector": config.kv_transfer_config or cache.kv_offloading_size,
        "with context parallelism": max(shares) > 1,
        "with micro-batching": parallel.use_ubatching,
        "with --max-num-scheduled-tokens below --max-model-len": (
            (scheduler.max_num_scheduled_tokens or context) < context
        ),
    }
    for what in (what for what, applies in refused.items() if applies):
        raise ValueError(f"vLLM cannot serve a prefix model {what}")
    cache.enable_prefix_caching = False  # a prefix's keys depend on all of it
    scheduler.enable_chunked_prefill, scheduler.long_prefill_token_threshold = False, 0
    scheduler.max_num_batched_tokens = max(scheduler.max_num_batched_tokens, context)
    config.attention_config.use_non_causal = True  # which rules out backends that are only causal


def _without_causal_mask(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention import encoder_only_attention

    original(layer, *args, **kwargs)
    if _settings(get_current_vllm_config().model_config):
        unmasked = encoder_only_attention.create_encoder_only_attention_backend
        layer.attn_backend = unmasked(layer.attn_backend)


def _prefix_or_one_token(original: Any, scheduler: Any, request: Any, done: int, new: int) -> int:
    new = original(scheduler, request, done, new)
    if not (settings := _settings(scheduler.vllm_config.model_config)):
        return new
    wanted = max(1, min(request.num_prompt_tokens, settings["longest_prefix"]) - done)
    return wanted if wanted <= new else 0


def _refuse_prompt_logprobs(original: Any, params: Any, model_config: Any, *rest: Any) -> None:
    if params.prompt_logprobs is not None and _settings(model_config):
        raise _refusal("prompt_logprobs, since each token of a prompt sees the next one")
    original(params, model_config, *rest)


def _refuse(what: str, original: Any, server: Any, *args: Any, **kwargs: Any) -> Any:
    if _settings(server.model_config):
        raise _refusal(what)
    return original(server, *args, **kwargs)


def _refusal(what: str) -> Exception:
    from vllm.exceptions import VLLMValidationError

    return VLLMValidationError(f"a prefix model does not support {what}")
