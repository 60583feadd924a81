"""Decoding from a CUDA graph gives the eager text, on the simulated GPU or on a real one."""

import random
import warnings

import pytest
import torch
from launching import GPUS, Job

PROMPTS = [[1, 2, 3, 4, 1, 2, 3], [2], [4, 4, 1], [3, 1, 2, 2, 4, 1, 1, 3, 2, 2, 1], [1, 3]]
LLAMA = {"position_embedding_type": "rope", "num_query_groups": 2, "draft_adapter_rank": 2}


def begin(name):
    from megatron_ext.simulation import simulate

    warnings.filterwarnings("error", "the CUDA graph")
    return None if GPUS else simulate(name)


def assert_replays_give_the_eager_text(model, prompts, **options):
    from megatron_ext.inference import generate, replay

    replayed = generate(model, prompts, **options)
    assert replay._graphs[model].captured
    with model.register_forward_hook(lambda *_: None):  # which a graph would pass over
        assert generate(model, prompts, **options) == replayed


def ragged_batches():
    gpu = begin("V100")
    from drafting_support import drafting_model

    from megatron_ext.inference import generate, replay
    from megatron_ext.objectives.prefix import PrefixLM

    draw = random.Random(0)
    for shape in ({}, LLAMA):
        model = drafting_model(end_token_id=0, **shape)
        for drafts in (False, True):
            for rows, sampling in ((5, {}), (5, {"top_p": 0.9, "seed": 1}), (1, {"vocab_size": 4})):
                prompts = draw.sample(PROMPTS, rows)
                assert_replays_give_the_eager_text(
                    model, prompts, max_new_tokens=30, drafts=drafts, **sampling
                )
    blocks = drafting_model(PrefixLM(block_size=3), end_token_id=0, draft_tokens=0)
    assert_replays_give_the_eager_text(blocks, PROMPTS, max_new_tokens=11)

    model.end_token_id = None
    generate(model, PROMPTS[:3], max_new_tokens=9, drafts=False)
    graph = replay._graphs[model]
    type(model.rotary_pos_emb).forward.cache_clear()
    assert_replays_give_the_eager_text(model, PROMPTS[1:], max_new_tokens=12, drafts=False)
    assert replay._graphs[model].key == graph.key
    model.half()  # its weights move, so the old graph must go
    assert generate(model, PROMPTS[1:], max_new_tokens=2, drafts=False)
    assert not (gpu and gpu.faults)


def test_ragged_batches_give_the_eager_text_with_and_without_drafts():
    Job(ragged_batches, on_gpu=GPUS > 0).wait().check()


def waits_and_calls():
    gpu = begin("V100")
    from drafting_support import drafting_model

    from megatron_ext.inference.generation import continue_prompts
    from megatron_ext.inference.sampling import Sampler

    def cost(layers, tokens, rows=1):
        model, found = drafting_model(num_layers=layers, **LLAMA), []
        for _ in range(2):  # the first call captures
            gpu.waits.clear(), gpu.operators.clear()
            (row, *_) = continue_prompts(model, [[1]] * rows, tokens, Sampler(top_k=3, seed=0))
            found = [row.passes, gpu.waits.total(), gpu.operators.total()]
        return torch.tensor(found)

    for layers in (1, 3):
        passes, waits, operators = cost(layers, 20) - cost(layers, 6)
        assert 0 < waits <= passes < 14 and operators < 150 * passes  # so drafts were accepted
    assert cost(1, 20, rows=9)[0] == 20  # a large batch takes no drafts


@pytest.mark.skipif(GPUS > 0, reason="only the simulated GPU counts waits")
def test_the_host_waits_once_a_pass_and_drafts_are_for_small_batches():
    Job(waits_and_calls).wait().check()


def long_context():
    gpu = begin("H100")
    from drafting_support import drafting_model

    from megatron_ext.inference import replay
    from megatron_ext.ops import flash

    replay.SPLIT_KEYS = flash.SPLIT_KEYS = 8
    model = drafting_model(fp16=True, num_layers=1, num_attention_heads=2, draft_tokens=1)
    for drafts in (False, True):
        assert_replays_give_the_eager_text(model, PROMPTS[2:4], max_new_tokens=7, drafts=drafts)
    assert not gpu or gpu.operators["triton merge_splits"]


@pytest.mark.slow
def test_a_long_context_gives_the_eager_text():
    Job(long_context, on_gpu=GPUS > 0).wait().check()


def stale_positions():
    begin("V100")
    from drafting_support import drafting_model

    from megatron_ext.inference import generate, replay

    model, run = drafting_model(), replay.ReplayedPass._run_from_buffers
    with model.register_forward_hook(lambda *_: None):
        expected = generate(model, PROMPTS, max_new_tokens=9)

    def stale(self):
        graph, outputs = self._graph, run(self)
        if torch.cuda.is_current_stream_capturing():
            self.old = graph.inputs
            graph.inputs = graph.inputs._replace(positions=graph.inputs.tokens.clone())
        return outputs

    replay.ReplayedPass._run_from_buffers = stale
    with pytest.warns(RuntimeWarning, match="failed its check: its hidden states are off"):
        assert generate(model, PROMPTS, max_new_tokens=9) == expected


def test_a_graph_that_fails_its_check_is_named_and_left_out():
    Job(stale_positions, on_gpu=GPUS > 0).wait().check()
