import pytest
import torch

from megatron_ext.inference import generate
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

EOD, CONTEXT = 0, 24
PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3, 2], [11, 12, EOD, 13, 14, 15, 16]]
PACKED = {"eod_id": EOD, "reset_attention_mask": True, "reset_position_ids": True}
# name: (objective, the prefix that each prompt must get)
OBJECTIVES = {
    "prefix": (PrefixLM(), [3, 8, 7]),
    "causal": (PrefixLM("none"), [1, 1, 1]),
    "always-causal": (PrefixLM(causal_fraction=1), [1, 1, 1]),
    "fixed": (PrefixLM(4), [3, 4, 4]),
    "blocks": (PrefixLM(block_size=3), [3, 8, 7]),
    "causal-blocks": (PrefixLM("none", 3), [3, 3, 3]),
    "packed-blocks": (PrefixLM(block_size=2, **PACKED), [3, 8, 4]),
}


def small_model(objective=None, end_token_id=None, **overrides):
    sizes = {"num_layers": 2, "hidden_size": 32, "vocab_size": 100, "seq_length": CONTEXT}
    model = build_model("tiny", init_method_std=0.3, seed=0, **sizes | overrides)
    model.objective, model.end_token_id = objective or PrefixLM(), end_token_id
    return model


def generate_and_record(model, prompts, **options):
    """The continuations, and the logits `[b, steps * block, vocabulary]` that chose them."""
    steps = []
    with model.register_forward_hook(lambda _model, _inputs, logits: steps.append(logits)):
        return generate(model, prompts, **options), torch.cat(steps, dim=1)


@pytest.mark.parametrize("max_new_tokens", [7, 99], ids=["some", "to-the-end"])
@pytest.mark.parametrize("positions", ["learned_absolute", "rope"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_cached_logits_equal_a_full_pass_under_the_training_mask(name, positions, max_new_tokens):
    objective, prefixes = OBJECTIVES[name]
    block = objective.block_size
    model = small_model(objective, position_embedding_type=positions, num_query_groups=2)
    outputs, cached = generate_and_record(model, PROMPTS, max_new_tokens=max_new_tokens)
    for row, (prompt, new, prefix) in enumerate(zip(PROMPTS, outputs, prefixes, strict=True)):
        tokens = torch.tensor([prompt + new])
        batch = build_batch(tokens, [prefix], block, objective.splitting_id)
        full = model(batch.tokens, batch.position_ids, batch.spans)[0]
        assert full[len(prompt) - block :][: len(new)].argmax(dim=-1).tolist() == new
        given = (len(prompt) - prefix) % block if objective.prefix_length == "none" else 0
        most = min(max_new_tokens, CONTEXT + 1 - len(prompt))
        assert objective.eod_id not in new
        assert len(new) == most or cached[row, given + len(new)].argmax().item() == objective.eod_id
        torch.testing.assert_close(
            cached[row, given : given + len(new)],
            full[len(prompt) - block :][: len(new)],
            rtol=0,
            atol=1e-4,
        )


def test_a_step_gives_a_whole_block():
    model, steps = small_model(PrefixLM(block_size=4)), []
    model.register_forward_pre_hook(lambda _model, inputs: steps.append(inputs[0].shape[1]))
    assert len(generate(model, [PROMPTS[1]], max_new_tokens=12)[0]) == 12
    assert steps == [8, 4, 4]


@pytest.mark.parametrize("block_size", [1, 3])
def test_each_row_stops_before_its_own_end_token(block_size):
    model = small_model(PrefixLM(block_size=block_size))
    free = generate(model, PROMPTS, max_new_tokens=10)
    model.end_token_id = end = free[0][4]
    expected = [row[: row.index(end)] if end in row else row for row in free]
    assert len({len(row) for row in expected}) > 1
    assert generate(model, PROMPTS, max_new_tokens=10) == expected


def test_a_short_prompt_is_read_after_end_tokens():
    model = small_model(PrefixLM(block_size=3), EOD)
    expected = generate(model, [[EOD] * 3, [EOD, EOD, 7]], max_new_tokens=5)
    assert all(expected) and generate(model, [[], [7]], max_new_tokens=5) == expected


@pytest.mark.parametrize(
    ("objective", "end_token_id", "prompt"),
    [(PrefixLM(), None, []), (PrefixLM(**PACKED), EOD, []), (PrefixLM(**PACKED), EOD, [4, EOD])],
)
def test_a_short_prompt_is_refused_where_nothing_can_precede_it(objective, end_token_id, prompt):
    with pytest.raises(UsageError, match="at least 1 token"):
        generate(small_model(objective, end_token_id), [prompt], max_new_tokens=1)


def test_the_limits_of_the_context_and_of_nothing():
    model = small_model()
    assert len(generate(model, [[1] * CONTEXT], max_new_tokens=5)[0]) == 1
    assert generate(model, PROMPTS, max_new_tokens=0) == [[], [], []]
    assert generate(model, [], max_new_tokens=5) == []


def test_a_seed_repeats_a_sample_and_leaves_the_global_stream_alone():
    model, state = small_model(), torch.get_rng_state()
    first, again, other = (
        generate(model, [[1, 2]] * 2, max_new_tokens=9, temperature=2, seed=s) for s in (1, 1, 2)
    )
    assert first == again != other and first[0] != first[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_in_training_generates_without_dropout_and_goes_on_as_before():
    model = small_model(hidden_dropout=0.5)
    batch = build_batch(torch.tensor([PROMPTS[1]]))
    expected = generate(small_model(), PROMPTS, max_new_tokens=5)
    assert generate(model, PROMPTS, max_new_tokens=5) == expected
    assert all(module.training for module in model.modules())
    inputs = batch.tokens, batch.position_ids, None
    assert torch.equal(model.eval()(*inputs), small_model()(*inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1] * (CONTEXT + 1)]}, "25 tokens, but the model reads at most 24"),
        ({"prompts": [1, 2]}, "list of lists"),
        ({"prompts": ["text"]}, "list of lists"),
        ({"prompts": [[100]]}, r"\[0, 100\)"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        generate(small_model(), **{"prompts": PROMPTS, "max_new_tokens": 1} | arguments)
