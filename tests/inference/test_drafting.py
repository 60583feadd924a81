"""Decoding with drafts against plain decoding, and against passes with no cache."""

import functools
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from drafting_support import CONTEXT, DEPTH, drafting_model

from megatron_ext.inference import acceptance, decoding, generation
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.inference.generation import tokens_per_pass
from megatron_ext.inference.sampling import Sampler
from megatron_ext.objectives.drafts import append_drafts
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

generate = functools.partial(generation.generate, drafts=True)
continue_prompts = functools.partial(generation.continue_prompts, drafts=True)
OBJECTIVES = {
    "prefix": PrefixLM(),
    "causal": PrefixLM("none"),
    "fixed": PrefixLM(4),
    "pairs": Pairs(),
    "packed": PrefixLM(eod_id=0, reset_attention_mask=True, reset_position_ids=True),
}
MODELS = {
    "learned": {},
    "rope-adapter": {
        "position_embedding_type": "rope",
        "num_query_groups": 2,
        "draft_adapter_rank": 2,
    },
}
EVERY_DEPTH = set(range(DEPTH + 1))


def random_prompts(count, seed=0):
    """Prompts of every length up to the whole context, none of which ends in token 0."""
    draw = random.Random(seed)
    lengths = [CONTEXT - 1, CONTEXT - 2, *(draw.randrange(12) for _ in range(count - 2))]
    return [[*draw.choices(range(5), k=length), draw.randrange(1, 5)] for length in lengths]


PROMPTS = random_prompts(48)


@pytest.fixture
def accepted(monkeypatch):
    """How often each number of proposals was accepted, among rows that had some to verify."""
    counts, advance = Counter(), decoding._advance

    def counting(row, found, *rest):
        counts.update([found[0] - 1] if len(found) > 2 and not row.done else [])
        advance(row, found, *rest)

    monkeypatch.setattr(decoding, "_advance", counting)
    return counts


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_greedy_text_is_that_of_plain_decoding(name, kind, accepted):
    model = drafting_model(OBJECTIVES[name], **MODELS[kind])
    for options in ({"max_new_tokens": 7, "vocab_size": 3}, {"max_new_tokens": 99}):
        plain = generate(model, PROMPTS, drafts=False, **options)
        assert generate(model, PROMPTS, **options) == plain
    is_full = [len(a + b) == CONTEXT + 1 for a, b in zip(PROMPTS, plain, strict=True)]
    assert any(is_full) and all(is_full) == (name != "packed")
    assert set(accepted) == EVERY_DEPTH


@pytest.mark.parametrize("end", range(5))
def test_an_end_token_stops_each_row_where_plain_decoding_does(end):
    model = drafting_model(end_token_id=end)
    plain = generate(model, PROMPTS, max_new_tokens=12, drafts=False)
    assert generate(model, PROMPTS, max_new_tokens=12) == plain
    assert len(set(map(len, plain))) > 2


def test_until_is_shown_what_plain_decoding_shows_it(accepted):
    model, shown = drafting_model(), {False: [], True: []}

    def text(drafts):
        def until(ids):
            shown[drafts].append(ids)
            return sum(ids) > 12 and ids[-1] == ids[-2]

        return generate(model, PROMPTS, max_new_tokens=20, until=until, drafts=drafts)

    assert text(True) == text(False)
    assert sorted(shown[True]) == sorted(shown[False]) and set(accepted) == EVERY_DEPTH


@pytest.mark.parametrize("kernel", ["reference", "tiled", "softmax"])
def test_every_kernel_reads_a_cache_of_uneven_rows(kernel):
    model = drafting_model(attention_kernel=kernel)
    plain = generate(model, PROMPTS[:8], max_new_tokens=99, drafts=False)
    assert generate(model, PROMPTS[:8], max_new_tokens=99) == plain


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_proposals_are_the_drafts_of_training(kind):
    """Any proposals give the right text, so only this shows that they are the right ones."""
    model, prompts, most = drafting_model(**MODELS[kind]), PROMPTS[2:14], 9
    rows = continue_prompts(model, prompts, most, Sampler())
    for prompt, row in zip(prompts, rows, strict=True):
        batch = model.objective.batch(torch.tensor([row.tokens + [0] * DEPTH]), [len(prompt)])
        anchors = torch.arange(len(row.tokens) - 1)[None]
        batch = append_drafts(batch, anchors, DEPTH, 1.0)
        logits = model(batch.tokens, batch.position_ids, batch.spans)[0]
        drafts = logits[-anchors.numel() * DEPTH :].argmax(-1).view(-1, DEPTH).tolist()
        known, passes = len(prompt) + 1, 1
        while known < len(row.tokens):
            pairs = zip(drafts[known - 2], row.tokens[known:], strict=False)
            known += 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            passes += 1
        assert row.passes == passes
    assert len({row.passes for row in rows}) > 2  # so the rows went at their own pace
    assert tokens_per_pass(rows) == most * len(rows) / sum(row.passes for row in rows)


def test_plain_decoding_writes_one_token_a_pass_and_computes_no_draft():
    model, lowest = drafting_model(end_token_id=2), []
    model.register_forward_pre_hook(lambda _model, inputs: lowest.append(inputs[0].min()))
    assert tokens_per_pass(continue_prompts(model, PROMPTS, 9, Sampler(), drafts=False)) == 1
    assert min(lowest) >= 0


def test_a_cpu_uses_drafts_only_when_asked():
    model = drafting_model(device="cpu")
    assert tokens_per_pass(generation.continue_prompts(model, PROMPTS[2:9], 9, Sampler())) == 1
    assert tokens_per_pass(continue_prompts(model, PROMPTS[2:9], 9, Sampler())) > 1


def test_broken_logits_are_reported():
    model = drafting_model()
    model.output_layer.weight.data[2] = torch.nan
    with pytest.raises(UsageError, match="not finite"):
        generate(model, PROMPTS[:2], max_new_tokens=2, top_p=0.5)


# The first token comes from the prompt's pass, so five reach every depth and the token after them.
PROMPT, LENGTH, TOKENS, SAMPLES = [1, 2], DEPTH + 2, 3, 4000
SAMPLING = {
    "temperature": {"temperature": 1.5},
    "top-k": {"temperature": 2, "top_k": 2},
    "top-p": {"temperature": 2, "top_p": 0.8},
}


@torch.no_grad()
def exact_distribution(model, temperature, top_k=TOKENS, top_p=1.0):
    """The probability of each continuation, from full passes and a separately written filter."""
    texts = list(itertools.product(range(TOKENS), repeat=LENGTH))
    rows = torch.tensor([[*PROMPT, *text] for text in texts])
    batch = model.objective.batch(rows, [len(PROMPT)] * len(rows))
    logits = model(batch.tokens, batch.position_ids, batch.spans)[:, -LENGTH:, :TOKENS].cpu()
    odds = (logits.double() / temperature).softmax(-1)
    is_likelier = odds[..., None, :] > odds[..., None]
    odds = odds * (is_likelier.sum(-1) < top_k)
    odds = odds * ((odds[..., None, :] * is_likelier).sum(-1) < top_p * odds.sum(-1, keepdim=True))
    odds = odds / odds.sum(-1, keepdim=True)
    return texts, odds.gather(-1, rows[:, -LENGTH:, None])[..., 0].prod(-1)


def p_value(options):
    """Pearson's test of the joint distribution of whole continuations. Rare ones share a cell."""
    model = drafting_model(num_layers=1, vocab_size=4, init_method_std=0.2)
    sampler = Sampler(**options, seed=0, vocab_size=TOKENS)
    rows = continue_prompts(model, [PROMPT] * SAMPLES, LENGTH, sampler)
    counts = Counter(tuple(row.continuation) for row in rows)
    texts, odds = exact_distribution(model, **options)
    seen, expected = torch.tensor([counts[text] for text in texts]), odds * SAMPLES
    if seen[odds > 0].sum() < SAMPLES:
        return 0.0  # a text that cannot be was written
    is_rare = expected < 5
    seen, expected = (torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (seen, expected))
    terms = ((seen - expected) ** 2 / expected)[expected > 0]
    assert len(terms) > 10
    return torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2).item()


@pytest.mark.parametrize("name", SAMPLING)
def test_sampled_text_has_the_models_distribution(name, accepted):
    assert p_value(SAMPLING[name]) > 1e-3
    assert min(accepted[count] for count in EVERY_DEPTH) > 50


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("_accepts", lambda self, p, q: self._uniform(p) < p),
        ("_accepts", lambda self, p, q: self._uniform(p) * q < 1.5 * p),
        ("_remainder", lambda self, p, q: p),
    ],
    ids=["without-q", "lenient", "redraw-from-p"],
)
def test_a_wrong_rule_of_acceptance_is_caught(name, wrong, monkeypatch):
    monkeypatch.setattr(Sampler, name, wrong)
    assert p_value(SAMPLING["temperature"]) < 1e-6


def test_a_seed_repeats_a_sample_and_plain_decoding_ignores_the_drafter():
    model, options = drafting_model(), {"max_new_tokens": 9, "top_p": 0.9, "seed": 1}
    assert generate(model, PROMPTS, **options) == generate(model, PROMPTS, **options)
    without = drafting_model(draft_tokens=0)
    without.load_state_dict(model.state_dict(), strict=False)
    assert generate(model, PROMPTS, drafts=False, **options) == generate(
        without, PROMPTS, **options
    )


@pytest.mark.parametrize("name", ["prefix", "causal"])
@torch.no_grad()
def test_acceptance_is_the_drafts_agreement_with_the_model(name, monkeypatch):
    monkeypatch.setattr(acceptance, "POSITIONS_PER_ANCHOR", 1)  # so that every position is one
    model, text = drafting_model(OBJECTIVES[name]), np.random.default_rng(0).integers(5, size=17)
    found = evaluate(model, text, seq_length=16, batch_size=1, prefix_length=4)
    batch = PrefixLM().batch(torch.tensor(text)[None], [4 if name == "prefix" else 1])
    batch = append_drafts(batch, torch.arange(16)[None], DEPTH)
    choices = model(batch.tokens, batch.position_ids, batch.spans)[0].argmax(-1).cpu()
    own, drafts = choices[:16].tolist(), choices[16:].view(16, DEPTH).tolist()
    for depth, figures in enumerate(found["drafts"], 1):
        agree = [drafts[at][:depth] == own[at + 1 : at + 1 + depth] for at in range(3, 16 - depth)]
        assert (figures["positions"], figures["acceptance"]) == (len(agree), np.mean(agree))
    assert 0 < found["drafts"][0]["acceptance"] < 1 and depth == DEPTH
