"""Reading a table of runs."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext import cli
from megatron_ext.planner.runs import predict_runs
from megatron_ext.util.errors import UsageError

PUBLISHED = Path(__file__).parents[2] / "examples/planner/published-runs.csv"
ROWS = list(csv.DictReader(PUBLISHED.read_text().splitlines()))
SOME = ROWS[::9]
MEASURED = ("step_seconds", "tflops_per_gpu", "peak_mem_gb", "mem_kind", "fits", "step_basis")
seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)


def as_text(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "runs.csv"

    def read(content):
        content = as_text(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return predict_runs(path)["runs"]

    return read


def predictions(runs):
    return [(run["step_seconds"], run["peak_mem_gb"], run["fits"]) for run in runs]


def test_every_row_gets_numbers_whether_it_fits_or_not(plan):
    runs = plan("runs", PUBLISHED)["runs"]
    assert [run["id"] for run in runs] == [row["id"] for row in ROWS]
    assert all(run["step_seconds"] > 0 and run["peak_mem_gb"] > 0 for run in runs)
    assert {run["fits"] for run in runs} == {True, False}


def test_neither_measurements_nor_names_feed_a_prediction(read):
    blank = dict.fromkeys([*MEASURED, "id", "source", "note"], "")
    assert predictions(read([row | blank for row in ROWS])) == predictions(read(ROWS))


def test_the_framework_decides_the_bytes(read):
    old, core = read([ROWS[0], ROWS[0] | {"framework": "Megatron-Core"}])
    assert core["peak_mem_gb"] < old["peak_mem_gb"] - 1


def test_defaults_are_stated(read):
    (run,) = read([ROWS[0] | {"framework": "mine", "vpp": "", "dtype": "", "dp": ""}])
    assert run["defaults"] == {"framework": "Megatron-LM", "vpp": 1, "dtype": "fp16", "dp": 1}
    assert predictions([run]) == predictions(read(ROWS[:1]))


@seeded
@given(
    st.sampled_from([";", "\t", ","]),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "Läufe, 2021\r\n\r\n", "sep=;\n"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_spreadsheets_file_reads_the_same(read, delimiter, mark, encoding, title, newline):
    rows = [{k: re.sub(r"^(\d+)\.(\d+)$", rf"\1{mark}\2", v) for k, v in r.items()} for r in SOME]
    text = title + as_text(rows, delimiter).replace("\r\n", newline)
    assert read(text.encode(encoding)) == read(SOME)


@pytest.mark.parametrize("hidden", ["6,144", "6 144", "6144.0", "6.144"])
def test_a_count_may_have_separators(read, hidden):
    assert read([ROWS[0] | {"hidden": hidden}]) == read(ROWS[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": ""}, "line 2: layers is empty"),
        ({"tp": "four"}, "line 2: tp is 'four'"),
        ({"seq": "1024.5"}, "not a whole number"),
        ({"pp": "4.000"}, "without separators"),
        ({"gpus": "17"}, "tp x pp x dp"),
        ({"gpu": "TPU"}, "unknown GPU 'TPU'"),
        ({"recompute": "some"}, "one of none, selective, full"),
        ({"step_seconds": "inf"}, "not a positive number"),
        ({"micro_batch": "8"}, "less than micro_batch"),
    ],
)
def test_a_bad_cell_is_named(read, change, message):
    with pytest.raises(UsageError, match=message):
        read([ROWS[0] | change])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\x03\x04\0\0", "not a text file"),
        ("Läufe\nlayers".encode("cp1252"), "save it as UTF-8"),
        (as_text(ROWS[:1]).replace("hidden", "width"), "no column named hidden"),
        (as_text(ROWS[:1]).replace("vocab,", "tp,", 1), "two columns named tp"),
        (as_text(ROWS[:1]).replace("25.59", "25,59"), "the separator or a line break needs quotes"),
        (as_text(ROWS[:1]).splitlines()[0], "no rows"),
        (as_text([ROWS[1] | {"step_seconds": "1,381", "peak_mem_gb": "2,5"}], ";"), "1,381"),
    ],
    ids=["empty", "workbook", "code page", "missing", "twice", "shifted", "header", "ambiguous"],
)
def test_a_bad_file_is_named(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@seeded
@given(
    st.dictionaries(
        st.sampled_from(list(ROWS[0])),
        st.just("") | st.text(max_size=6) | st.integers(-2, 10**10).map(str) | st.floats().map(str),
        max_size=3,
    )
)
def test_any_cells_give_finite_numbers_or_a_message(read, change):
    try:
        runs = read([ROWS[0] | change])
    except UsageError as error:
        assert "runs.csv" in str(error)
    else:
        assert json.dumps(runs, allow_nan=False) and runs[0]["step_seconds"] > 0


def test_an_id_stays_text_in_the_table(tmp_path, capsys):
    (tmp_path / "runs.csv").write_text(as_text([ROWS[0] | {"id": "a\x1b[2J\n{b}", "vpp": ""}]))
    assert cli.main(["plan", "runs", str(tmp_path / "runs.csv")]) == 0
    output = capsys.readouterr().out
    assert output.count(r"a\x1b[2J\n{b}") == 2 and "\x1b" not in output
