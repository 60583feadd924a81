import json
import os
import subprocess
import sys

import pytest

from megatron_ext import __version__
from megatron_ext.cli import main
from megatron_ext.cli.output import figure_table, report, table


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "megatron_ext.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "prepare" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "megatron", "numpy", "sentencepiece"}


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"sagpt {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "invalid choice"),
        ("plan largest --node-count 2", "`sagpt plan largest` does not take --node-count: did you"),
        ("bench", "required: BENCHMARK"),
        ("bench softmax --shape 1 1 8 9", "the shape must be"),
    ],
)
def test_a_mistake_gives_status_2(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err


def test_json_is_alone_on_standard_output(capfd):
    def work():
        print("from Python")
        os.write(1, b"from native code\n")
        return {"answer": 42}

    report(work, str, as_json=True)
    out, err = capfd.readouterr()
    assert json.loads(out) == {"answer": 42}
    assert "from Python" in err and "from native code" in err


def test_tables_align_names_left_and_figures_right():
    assert table([["name", "ms"], ["a", "10.5"]]) == "name    ms\na     10.5"


@pytest.mark.slow
def test_bench_softmax_prints_a_row_for_each_case(capsys):
    assert main(["bench", "softmax", "--shape", "1", "1", "32", "32", "--rounds", "1"]) == 0
    out = capsys.readouterr().out
    assert "[1, 1, 32, 32]" in out
    assert out.count("fp32") == out.count("bf16") + out.count("fp16") > 0


def test_the_cluster_benchmarks_start_without_torch():
    modules = "allreduce, availability, max_model, scaling"
    code = f"import sys; from megatron_ext.bench.cluster import {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "megatron"} & set(imported)


def test_a_missing_figure_leaves_a_gap_and_an_empty_column_is_dropped():
    columns = {"name": "{name}", "ms": "{ms:.1f}", "GiB": "{gib}"}
    rows = [{"name": "a", "ms": 10.5, "gib": None}, {"name": "b"}]
    assert figure_table(columns, rows) == "name    ms\na     10.5\nb"


def test_an_ascii_locale_gets_escapes_for_other_characters():
    code = "from megatron_ext import cli; cli.main(['--version']); print('\\xab')"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (result.returncode, result.stdout.split()[-1]) == (0, b"\\xab"), result.stderr
