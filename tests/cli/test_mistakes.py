"""Repeated flags and bad prompts."""

import json
import shutil
from pathlib import Path

import pytest
from launching import refusal, train

from megatron_ext import cli

RUN = str(Path(__file__).parents[1] / "fixtures" / "v1" / "run")


@pytest.mark.parametrize(
    ("command", "note"),
    [
        ("prepare x -o c --json-key a --json-key=b", "--json-key is given more than once: b is"),
        ("prepare x -o c --output d", "d is used, and c is dropped"),
        ("prepare x -o c --vocab-size 400 --vocab-size 500", "500 is used, and 400 is dropped"),
        ("eval run --seed 0 --seed 1", "1 is used, and 0 is dropped"),
        ("prepare x -o c --json-key a --json-key a", None),
        ("generate run --prompt a --prompt b", None),
    ],
)
def test_a_flag_that_drops_an_earlier_value_says_so(capsys, command, note):
    cli._parse(command.split())
    output, errors = capsys.readouterr()
    assert not output and (note in errors if note else not errors)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("caf\udce9", "--prompt 2 is not UTF-8 at character 4"),
        ("cat " * 50, "prompt 2: the prompt has"),
        ("", "prompt 2: this model needs a prompt of at least 2"),
    ],
)
def test_a_bad_prompt_is_named(capsys, prompt, message):
    assert cli.main(["generate", RUN, "--prompt", "the old cat", "--prompt", prompt]) == 2
    assert message in capsys.readouterr().err


def test_a_model_with_spare_vocabulary_generates_only_text(tmp_path, capsys):
    corpus = shutil.copytree(Path(RUN, "corpus"), tmp_path / "corpus")
    train(tmp_path / "run", "--num-layers 1 --train-iters 1 --vocab-size 3000", corpus=corpus)
    flags = "--prompt cat --temperature 5 --seed 0 --json"
    assert cli.main(["generate", str(tmp_path / "run"), *flags.split()]) == 0
    assert max(json.loads(capsys.readouterr().out)["samples"][0]["token_ids"]) < 300


@pytest.mark.parametrize(
    "command",
    [
        "plan search --nodes 1 --cluster FILE",
        "plan search --nodes 1 --calibrate FILE",
        "plan search --nodes 1 --model FILE",
        "prepare FILE -o out",
        "--per-split-data-args-path FILE",
        "--mock-data --engine deepspeed --deepspeed-config FILE",
    ],
)
def test_deep_nesting_is_refused_with_the_files_name(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    depth = 1200 if "deepspeed" in command else 50_000  # which the parser of JSON still takes
    text = '{"zero_optimization":' + '{"a":' * depth + "1" + "}" * (depth + 1)
    file = tmp_path / "deep.json"
    file.write_text("a = " + "[" * depth + "]" * depth if "cluster" in command else text)
    command = command.replace("FILE", str(file))
    if command.startswith("--"):
        assert "deep.json" in refusal(tmp_path / "run", command, base="")
    else:
        assert cli.main(command.split()) == 2 and "deep.json" in capsys.readouterr().err
