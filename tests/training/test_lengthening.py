"""A trained model goes on at a greater length, and evaluation, generation and export follow."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from launching import start, train

from megatron_ext import cli
from megatron_ext.checkpoint.manifest import Lineage, Manifest
from megatron_ext.config.shape import Shape
from megatron_ext.inference import generate
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.training.resolving.lengthening import describe_lengthening, lengthened
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError

SIZES = {"num_layers": 2, "hidden_size": 24, "num_attention_heads": 2, "vocab_size": 300}
LLAMA = {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True}
# With no step size, so that the saved weights are those that the run began with.
STILL = "--seq-length 40 --global-batch-size 3 --train-iters 1 --lr 0 --eval-iters 0 --split 9,1,0"


def short_model(folder, corpus, **options):
    model = build_model("tiny", seq_length=16, init_method_std=0.2, seed=0, **SIZES, **options)
    save_model(model, folder, tokenizer=load_tokenizer(corpus))
    return model.eval()


def logits(model, length):
    tokens = torch.arange(length)[None] * 7 % 300
    return model(tokens, torch.arange(length)[None], None, unpadded=True).detach().cpu()


def test_learned_positions_repeat(tmp_path, corpus):
    """On shards that end inside a row, and while the vocabulary gains an objective's tokens."""
    old = short_model(tmp_path / "short", corpus)
    flags = f"--pretrained-checkpoint {tmp_path / 'short'} --objective span-corruption"
    job = start(tmp_path / "long", flags, corpus=corpus, base=STILL, ranks=3)
    line = "max-position-embeddings 16 -> 40; position p starts from the embedding of p mod 16"
    assert line in job.wait().check().output
    new = load_model(tmp_path / "long")
    before, after = (model.embedding.position_embeddings.weight for model in (old, new))
    assert torch.equal(after, before.repeat(3, 1)[:40])
    assert torch.equal(logits(new, 16)[..., :300], logits(old, 16))
    new.end_token_id = None
    assert len(generate(new, [[5] * 30], max_new_tokens=5)[0]) == 5
    assert cli.main(["eval", str(tmp_path / "long"), "--seq-length", "40"]) == 0


@pytest.mark.slow
def test_rotary_scaling_reaches_the_export_and_a_resume(tmp_path, corpus):
    import transformers

    old = short_model(tmp_path / "short", corpus, add_bias_linear=False, **LLAMA)
    scaling = "--rotary-seq-len-interpolation-factor 3 --rotary-base 500"
    flags = f"--pretrained-checkpoint {tmp_path / 'short'} {scaling}"
    train(tmp_path / "long", flags, corpus=corpus, base=STILL)
    resumed = f"{flags} --train-iters 2 CP 2"
    assert len(train(tmp_path / "long", resumed, corpus=corpus, base=STILL, ranks=2)) == 2
    assert cli.main(["export", str(tmp_path / "long"), "--output", str(tmp_path / "out")]) == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["max_position_embeddings"] == 40
    assert config["rope_parameters"] == {"rope_type": "linear", "factor": 3, "rope_theta": 500}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = theirs(torch.arange(40)[None] * 7 % 300).logits.detach()
    ours = logits(load_model(tmp_path / "long"), 40)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    assert (logits(old, 40) - expected).abs().max() > 0.01


def test_the_scaling_changes_only_with_the_length():
    shape = Shape(**SIZES, **LLAMA, max_position_embeddings=16)
    begin = StartingPoint(Path("short"), Manifest(shape, PrefixLM(), None), False, Lineage())
    with pytest.raises(UsageError, match=r"10000 there and 9 here.*a --seq-length above 16"):
        lengthened(begin, {"rotary_base": 9}, 16)
    assert lengthened(begin, {"max_position_embeddings": 8, "rotary_percent": 0.5}, 8) == shape
    asked = {"use_rope_scaling": True, "max_position_embeddings": 64}
    assert lengthened(begin, asked, 32) == replace(shape, **asked)
    assert (
        "stay as they were" in describe_lengthening(begin, lengthened(begin, {}, 32))["positions"]
    )
    assert describe_lengthening(begin, shape) == {}
