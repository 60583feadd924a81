"""A second plugin, for the tests alone: it lets vLLM's CUDA wheel run on a CPU.

That wheel lacks the compiled kernels of vLLM's CPU backend, so torch stands in for the paged
cache and its attention. The server, the scheduler, the cache's books and the model are vLLM's.
"""

import functools

import torch
import torch.nn.functional as F


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are `[pages, heads, page size, head_dim]`. A negative slot is padding."""
    is_real, page_size = slots >= 0, key_cache.shape[2]
    pages, offsets = slots[is_real] // page_size, slots[is_real] % page_size
    key_cache[pages, :, offsets] = key[: len(slots)][is_real]
    value_cache[pages, :, offsets] = value[: len(slots)][is_real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    bounds, page_size = query_start_loc.tolist(), key_cache.shape[2]
    for pages, keys, first, end in zip(
        options["block_table"].long(), seq_lens.tolist(), bounds, bounds[1:], strict=False
    ):
        places = torch.arange(keys)
        k, v = (
            x[pages[places // page_size], :, places % page_size] for x in (key_cache, value_cache)
        )
        is_visible = places <= places[first - end :, None] if options["causal"] else None
        q, k, v = (x.transpose(0, 1) for x in (query[first:end], k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, is_visible, scale=options["scale"], enable_gqa=True
        )
        output[first:end] = out.transpose(0, 1)


@functools.cache
def register():
    from vllm import _cpu_ops

    torch.ops._C.init_cpu_memory_env = lambda _: None
    vars(_cpu_ops).update(
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=write_cache,
        cpu_attention_with_kv_cache=attend,
    )
