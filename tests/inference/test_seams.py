"""A family or an objective that the package has never seen needs no change to it."""

import json
import re
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.tokenizers import MegatronTokenizer

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, Weight, export_family, families
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.importing import import_model
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.dataset import build_samples
from megatron_ext.inference import generate
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.models import build_model, load_model
from megatron_ext.objectives.base import Objective, option
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members

MODERN = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "squared_relu": True,
    "add_bias_linear": False,
}
SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}


class Arcee(Converter):
    """Llama with a squared ReLU and no gate."""

    name, layers = "arcee", "model.layers"
    weights: ClassVar = {
        "embedding.word_embeddings.": Weight("model.embed_tokens"),
        "self_attention.linear_qkv.layer_norm_": Weight("input_layernorm"),
        "self_attention.linear_qkv.": Weight(*(f"self_attn.{x}_proj" for x in "qkv"), qkv=True),
        "self_attention.linear_proj.": Weight("self_attn.o_proj"),
        "mlp.linear_fc1.layer_norm_": Weight("post_attention_layernorm"),
        "mlp.linear_fc1.": Weight("mlp.up_proj"),
        "mlp.linear_fc2.": Weight("mlp.down_proj"),
        "decoder.final_layernorm.": Weight("model.norm"),
        "output_layer.": Weight("lm_head"),
    }

    def to_config(self):
        sizes = {theirs: getattr(self.shape, ours) for ours, theirs in SIZES.items()}
        return sizes | {"tie_word_embeddings": True}

    @staticmethod
    def to_shape(config):
        return Shape(**{ours: config[theirs] for ours, theirs in SIZES.items()}, **MODERN)


@dataclass(frozen=True)
class EveryOther(Objective):
    name = "every-other"
    prefix: int = option("--toy-prefix", 2, type=int)

    def row_length(self, length):
        return 2 * length + 1

    def samples(self, rows, length, seed, indices):
        return self.batch(rows[:, ::2], [self.prefix] * len(rows))


def first_sample(corpus, objective):
    tokenizer = MegatronTokenizer.from_pretrained(
        metadata_path={"library": "null-text"}, vocab_size=300
    )
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=8,
        blend=([str(read_corpus(corpus).prefix)], None),
        split="1,0,0",
        tokenizer=tokenizer,
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    samples = build_samples(config, objective, 4, 0)[0]
    assert config.sequence_length == 8
    return samples.rows[0]["row"], samples.__getitems__([0])[0]


def test_a_new_objective_gets_rows_of_the_length_that_it_asks_for(corpus):
    row, sample = first_sample(corpus, EveryOther())
    assert len(row) == 17 and sample.labels.tolist() == row[2::2].tolist()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("spans", torch.zeros(1, 8, 2), "spans as torch.float32 [8, 2]: make it torch.int32"),
        ("labels", torch.zeros(1, 7).long(), "labels as torch.int64 [7]"),
        ("loss_mask", torch.ones(1, 8), "lets position 0 see its label"),
    ],
)
def test_a_faulty_objective_is_refused(corpus, field, value, message):
    class Faulty(EveryOther):
        def samples(self, *given):
            return super().samples(*given)._replace(**{field: value})

    with pytest.raises(UsageError, match=re.escape(message)):
        first_sample(corpus, Faulty())


def test_a_new_family_and_objective_evaluate_generate_and_convert(tmp_path, monkeypatch):
    sizes = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    model = build_model("tiny", vocab_size=50, seq_length=8, init_method_std=0.2, **sizes | MODERN)
    model.objective = EveryOther(3)
    figures = evaluate(model, np.arange(44), seq_length=8, batch_size=2)
    assert figures["target_tokens"] == 6 + 6 + 3
    assert len(generate(model, [[1, 2, 3]], max_new_tokens=4)[0]) == 4

    assert export_family(Shape(2, 32, 4)) == "gpt2"
    assert export_family(Shape(2, 30, 4, kv_channels=8)) is None
    assert export_family(model.shape) is None
    monkeypatch.setitem(families(), "arcee", Arcee)
    monkeypatch.setitem(members(Objective), "every-other", EveryOther)
    assert export_family(model.shape) == "arcee"
    assert export_family(replace(model.shape, rotary_percent=0.5)) is None

    (tmp_path / "run").mkdir()
    write_tensors(tmp_path / "run", model_shards(model))
    write_manifest(tmp_path / "run", Manifest(model.shape, model.objective, None))
    export_model(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "arcee"
    assert 'tags: ["arcee",' in (tmp_path / "out" / "README.md").read_text()
    import_model(str(tmp_path / "out"), tmp_path / "back")
    back = load_model(tmp_path / "back")
    assert (back.objective, back.shape) == (model.objective, model.shape)
    assert all(map(torch.equal, back.parameters(), model.parameters()))
