"""Time greedy decoding against transformers at its fastest, in milliseconds a token.

On a GPU that is its static cache, compiled into CUDA graphs. The prompt's pass is counted too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megatron_ext.bench import timing
from megatron_ext.config.presets import find_preset
from megatron_ext.convert.base import converter_for
from megatron_ext.inference.generation import continue_prompts, tokens_per_pass
from megatron_ext.inference.prompt_files import read_prompts
from megatron_ext.inference.prompting import Prompting
from megatron_ext.inference.sampling import Sampler
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.models.build import empty_model
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

USUAL_TOKENS_PER_PASS = 1.6  # of a trained drafter of depth 2: see docs/results.md
MOST_PROMPTS = 16


def run(
    source: str, prompts_file: str | None, length: int, new_tokens: int, rows: int, rounds: int
) -> dict[str, Any]:
    """Time a run's model on a file's prompts, or else the preset `source` with random weights."""
    if min(length, new_tokens, rows, rounds) < 1:
        raise UsageError("the lengths, the batch size and the rounds must be positive")
    device = timing.default_device()
    dtype = timing.training_dtype(device)
    if prompts_file:
        model = load_model(source, params_dtype=dtype)
        encode = Prompting(model, load_tokenizer(source)).encode
        prompts = [encode(each) for _, each in read_prompts(prompts_file, None)][:MOST_PROMPTS]
        model.end_token_id = model.origin = None  # so that all contenders write as many tokens
    else:
        shape = find_preset(source).shape(
            draft_tokens=2, max_position_embeddings=length + new_tokens
        )
        model, prompts = empty_model(shape, device, params_dtype=dtype).eval(), [[1] * length]
        for weight in model.parameters():
            weight.data.normal_(std=0.02) if weight.dim() == 2 else weight.data.fill_(1)
    written: dict[bool, list[Any]] = {}

    def ours(drafts: bool) -> None:
        write = partial(continue_prompts, model, sampler=Sampler(), drafts=drafts)
        written[drafts] = [write([each] * rows, new_tokens)[0] for each in prompts]

    contenders = {"transformers": _peer(model, dtype, prompts, rows, new_tokens)}
    contenders["plain"] = partial(ours, False)
    if model.shape.draft_tokens:
        contenders["drafts"] = partial(ours, True)
    times = {}
    for name, work in contenders.items():  # not in turns, since a model keeps only one graph
        work()  # transformers captures its graphs in its second call
        times[name] = timing.median_milliseconds({name: work}, device, rounds)[name]
    figures = {name: {"ms_per_token": ms / len(prompts) / new_tokens} for name, ms in times.items()}
    if "drafts" in figures:
        # A random drafter's guesses mean nothing, and a pass costs the same whatever it accepts.
        found = tokens_per_pass(written[True])
        counted = found if prompts_file else USUAL_TOKENS_PER_PASS
        cost = figures["drafts"]["ms_per_token"] * found / counted
        figures["drafts"] = {"ms_per_token": cost, "tokens_per_pass": counted}
    slowest = figures["transformers"]["ms_per_token"]
    table = [
        {"decoder": k, **x, "speedup": slowest / x["ms_per_token"]} for k, x in figures.items()
    ]
    sizes = {"model": source, "batch_size": rows, "new_tokens": new_tokens, "rounds": rounds}
    is_assumed = {"tokens_per_pass_is_assumed": not prompts_file}
    return timing.setting(device) | sizes | is_assumed | {"rows": table}


def _peer(
    model: Any, dtype: torch.dtype, prompts: list[list[int]], rows: int, new_tokens: int
) -> Callable[[], Any]:
    """Build transformers' model of the same shape. Its weights do not change its speed."""
    transformers, converter = require("transformers", "hf"), converter_for(model.shape)
    settings = converter.to_config() | {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(converter.name, **settings)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    with torch.device(model.device):
        peer = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=dtype).eval()
    cache = "static" if model.device.type == "cuda" else None
    write = partial(peer.generate, max_new_tokens=new_tokens, cache_implementation=cache)
    batches = [torch.tensor([each] * rows, device=model.device) for each in prompts]
    return lambda: [write(ids, attention_mask=torch.ones_like(ids)) for ids in batches]
