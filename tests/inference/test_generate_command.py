import json
import sys
from types import SimpleNamespace

import pytest

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.cli import main
from megatron_ext.inference import generate
from megatron_ext.models import build_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.tokenizers.sentence_piece import train_tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizer = train_tokenizer(["the quick brown fox jumps over the lazy dog"] * 9, 300)
    sizes = {"num_layers": 1, "hidden_size": 32, "seq_length": 32}
    model = build_model(
        "tiny", vocab_size=tokenizer.vocab_size, init_method_std=0.3, seed=0, **sizes
    )
    model.objective = PrefixLM(block_size=2)
    folder = tmp_path_factory.mktemp("model")
    write_tensors(folder, model_shards(model))
    tokenizer.save(folder)
    write_manifest(folder, Manifest(model.shape, model.objective, end_token_id=None))
    return str(folder), model, tokenizer


def test_it_prints_the_prompt_and_what_the_saved_model_adds(saved, capsys):
    folder, model, tokenizer = saved
    assert main(["generate", folder, "--prompt", "the lazy fox", "--max-new-tokens=6"]) == 0
    [new] = generate(model, [tokenizer.encode("the lazy fox")], max_new_tokens=6)
    assert capsys.readouterr().out == f"the lazy fox{tokenizer.decode(new)}\n"


def test_sampling_flags_arrive_and_a_full_context_is_announced(saved, capsys):
    folder, model, tokenizer = saved
    texts, options = ["the dog", "over the brown dog"], {"temperature": 2, "top_k": 9, "top_p": 0.9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--prompt={text}" for text in texts]
    assert main(["generate", folder, "--json", "--seed=4", *flags]) == 0
    out, err = capsys.readouterr()
    prompts = [tokenizer.encode(text) for text in texts]
    expected = generate(model, prompts, max_new_tokens=64, seed=4, **options)
    assert [sample["token_ids"] for sample in json.loads(out)["samples"]] == expected
    assert err.count("context of 32 is full") == 2


def test_a_mistake_gives_one_message(saved, tmp_path, capsys):
    assert main(["generate", str(tmp_path), "--prompt=the dog"]) == 2
    assert capsys.readouterr().err == f"sagpt: error: there is no checkpoint in {tmp_path}\n"
    assert main(["generate", saved[0], "--prompt", "the dog " * 40]) == 2
    assert "shorten it" in capsys.readouterr().err


def test_a_terminal_gets_the_same_text_as_it_grows(saved, capsys, monkeypatch):
    words = ["generate", saved[0], "--prompt", "the lazy fox", "--max-new-tokens=12"]
    assert main(words) == 0
    whole, parts = capsys.readouterr().out, []
    terminal = SimpleNamespace(isatty=lambda: True, write=parts.append, flush=lambda: None)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(words) == 0
    assert "".join(parts) == whole and len(list(filter(None, parts))) > 3
