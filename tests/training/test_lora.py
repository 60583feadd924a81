"""LoRA against PEFT, in every layout, and as the other commands see it."""

import functools
import json
import shutil

import peft
import pytest
import torch
import transformers
from gradients import STATE, assert_same_gradients, gradients, stored_tensors
from launching import assert_same_run, numbers, records, refusal, start, train, weights
from simulating import train_on

from megatron_ext.convert.exporting import export_model
from megatron_ext.data.tracing import trace
from megatron_ext.masks import additive_mask, build_batch
from megatron_ext.models import load_model
from megatron_ext.util.errors import UsageError

slow = pytest.mark.slow
SHORT = "--num-layers 2 --train-iters 4 --eval-interval 2 --micro-batch-size 3"
PLAIN = "--sharding none --attention-kernel reference"
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
# The base's flags, and the fine-tune's. The spans' sentinels make the embeddings learn.
KINDS = {
    "gpt": ("", "--prefix-length 9"),
    "llama": (LLAMA, "--draft-tokens 1"),
    "spans": ("", "--objective span-corruption"),
    "t5": ("--architecture encoder-decoder --position-embedding-type relative", ""),
}
BOUNDS = {"--fp16": (2e-3, 2e-2), "--bf16": (2e-2, 0.15), "": (1e-4, 2e-4)}


@pytest.fixture(scope="module")
def flags_of(tmp_path_factory, corpus):
    @functools.cache
    def base(flags):
        folder = tmp_path_factory.mktemp("base")
        train(folder, f"{SHORT} {flags}", corpus=corpus)
        return folder

    lora = f"{SHORT} --lora-rank 2 --lora-alpha 5 --seed 7"
    return lambda name: f"{lora} {KINDS[name][1]} --pretrained-checkpoint {base(KINDS[name][0])}"


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, flags_of, corpus):
    @functools.cache
    def trained(name):
        folder = tmp_path_factory.mktemp(name)
        train(folder, f"{flags_of(name)} {PLAIN}", corpus=corpus, on_gpu=False)
        return folder

    return trained


def in_pefts_order(name, stored):
    """GPT-2 keeps all queries, keys and values together, where Megatron keeps each head's."""
    is_qkv = name.endswith("linear_qkv.lora.up")
    return stored.unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(0, 2) if is_qkv else stored


def test_losses_gradients_and_the_merged_model_are_pefts(flags_of, corpus, tmp_path):
    """The first step has a rate of 0, so its checkpoint holds the initial matrices."""
    flags, run = (
        f"{flags_of('gpt')} --save-interval 1 --weight-decay 0 --clip-grad 0",
        tmp_path / "a",
    )
    ours = train(run, f"{flags} --lr 3e-2 --fp32", corpus=corpus)
    export_model(flags.split("--pretrained-checkpoint")[1].split()[0], tmp_path / "base")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", fan_in_fan_out=True)
    theirs = peft.get_peft_model(
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base"), config
    )
    modules = {"linear_qkv": "attn.c_attn", "linear_proj": "attn.c_proj"}
    modules |= {"linear_fc1": "mlp.c_fc", "linear_fc2": "mlp.c_proj"}
    matrices = {}
    for key, layers in stored_tensors(run / "checkpoints/iter_0000001", "decoder.").items():
        *_, linear, _, part = key.split(".")
        for number, values in enumerate(layers):
            side = {"down": "lora_A", "up": "lora_B"}[part]
            matrix = theirs.transformer.h[number].get_submodule(f"{modules[linear]}.{side}.default")
            matrix.weight.data.copy_(in_pefts_order(key, values))
            matrices[f"exp_avg.{key}".replace(".layers.", f".layers.{number}.")] = matrix.weight
    assert len(matrices) == 16 == sum(each.requires_grad for each in theirs.parameters())
    optimizer = torch.optim.Adam(matrices.values(), betas=(0.9, 0.95))
    for line in ours:
        batch = build_batch(
            torch.tensor([x["token_ids"] for x in trace(run, line["step"])]), [9] * 12
        )
        logits = theirs(batch.tokens, attention_mask=additive_mask(batch.spans)).logits
        scored = batch.loss_mask.bool()
        loss = torch.nn.functional.cross_entropy(logits[scored], batch.labels[scored])
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    for name, found in gradients(run).items():
        wanted = optimizer.state[matrices[name]]["exp_avg"]
        assert (in_pefts_order(name, found) - wanted).norm() < 2e-3 * wanted.norm(), name
    export_model(run, tmp_path / "merged")
    merged = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, theirs.merge_and_unload().state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("llama", 4, "TP 2 PP 2 --sequence-parallel --recompute-granularity full"),
        ("spans", 2, "--sharding full --bf16 --async-save"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("gpt", 4, "PP 2 --sharding full --recompute-granularity full"),
                ("gpt", 4, "TP 2 CP 2 --fp16"),
                ("gpt", 2, "--engine deepspeed --sharding full"),
                ("spans", 4, "TP 2 PP 2"),
                ("t5", 4, "TP 2 PP 2 --sequence-parallel"),
                ("t5", 2, "--sharding full --recompute-granularity full"),
            ]
        ),
    ],
)
def test_a_layout_matches_one_process_across_a_resume(
    flags_of, one_process, corpus, tmp_path, name, ranks, layout
):
    precision = next(each for each in BOUNDS if each in layout)
    for stop in ("--exit-interval 2", ""):
        flags = f"{flags_of(name)} {layout} {stop} {'' if precision else '--fp32'}"
        train(tmp_path, flags, corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path), records(one_process(name)), BOUNDS[precision][0])
    assert_same_gradients(tmp_path, one_process(name), BOUNDS[precision][1])
    stored = stored_tensors(tmp_path, ("embedding", "encoder", "decoder", "output", STATE))
    keys = [key for key in stored if "lora" not in key]
    assert all("embedding." in key for key in keys) and bool(keys) == (name in ("spans", "llama"))


@slow
def test_a_gpu_holds_the_frozen_model_in_16_bits(flags_of, one_process, corpus, tmp_path):
    output = train_on("V100", tmp_path, flags_of("gpt"), corpus=corpus)
    assert "V100" in output and ", fp16," in output and "failed its check" not in output, output
    assert_same_gradients(tmp_path, one_process("gpt"), BOUNDS["--fp16"][1])


def test_a_resume_is_exact_and_needs_the_same_base(flags_of, one_process, corpus, tmp_path):
    flags, base = flags_of("gpt").split("--pretrained-checkpoint")
    run, base = tmp_path / "old/run", shutil.copytree(base.strip(), tmp_path / "old/base")
    options = {"corpus": corpus, "on_gpu": False}
    train(run, f"{flags} {PLAIN} --pretrained-checkpoint {base} --exit-interval 1", **options)
    assert "another --lora-rank" in refusal(run, f"{flags} --lora-rank 3", **options)
    (tmp_path / "old").rename(tmp_path / "new")
    run, base = tmp_path / "new/run", tmp_path / "new/base"
    output = start(run, f"{SHORT} {PLAIN} --seed 7 --prefix-length 9", **options).wait().check()
    assert "rank 2, alpha 5: 2,048 parameters learn" in output.output
    assert numbers(run) == numbers(one_process("gpt"))
    assert torch.equal(weights(run), weights(one_process("gpt")))
    assert not torch.equal(weights(run), weights(base))

    step = json.loads(next(run.rglob("lora.json")).read_text())["base"][0].rpartition("/")[2]
    shutil.rmtree(base / "checkpoints" / step)
    assert "is missing: put it back" in refusal(run, flags, **options)
    shutil.copytree(run / "checkpoints/iter_0000001", base / "checkpoints" / step)
    with pytest.raises(UsageError, match="now has other weights"):
        load_model(run)
