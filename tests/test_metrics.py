import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from megatron_ext.util.errors import UsageError
from megatron_ext.util.metrics import append_metrics, cut_metrics, iter_metrics, read_metrics

TWO = '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": null}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.floats() | st.none(), min_size=1, max_size=8), st.data())
def test_a_file_cut_at_any_byte_gives_its_whole_lines_exactly(losses, data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "metrics.jsonl")
        for step, loss in enumerate(losses):
            append_metrics(path, {"step": step, "loss": loss})
        text = path.read_bytes()
        text = text[: data.draw(st.integers(0, len(text)))]
        path.write_bytes(text)
        found = [record["loss"] for record in read_metrics(path)]
    finite = [loss if loss is not None and math.isfinite(loss) else None for loss in losses]
    assert found == finite[: text.count(b"}")]


def test_a_line_finished_during_the_reading_is_not_taken_for_damage(path):
    path.write_text(TWO[:-8])
    records = iter_metrics(path)
    assert next(records)["step"] == 1
    with path.open("a") as file:
        file.write(TWO[-8:])
    assert [record["step"] for record in records] == [2]


def test_cutting_drops_later_steps_and_a_torn_line(path):
    path.write_text(TWO + '{"st')
    assert [record["step"] for record in cut_metrics(path, 1)] == [1]
    append_metrics(path, {"step": 2, "loss": 1.0})
    assert [record["loss"] for record in read_metrics(path)] == [2.5, 1.0]


def test_a_missing_file_has_no_steps(path):
    assert read_metrics(path) == []


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TWO,
        TWO.replace("\n", "\r\n\r\n"),
        TWO.strip(),
        TWO + "\0\0\0",
        TWO.replace("1,", "1.0,"),
    ],
)
def test_harmless_differences_are_read(path, text):
    path.write_bytes(text.encode())
    assert [record["loss"] for record in read_metrics(path)] == [2.5, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"oops\n" + TWO.encode(), "line 1"),
        (TWO.encode() + b"[1]\n", "line 3"),
        (b'{"step": "1"}\n', "line 1"),
        (b'{"step": true}\n', "line 1"),
        (b'{"step": NaN}\n', "line 1"),
        (b"step,loss", "line 1"),
        (TWO.encode("utf-16"), "UTF-8"),
        (TWO.replace("\n", "\r").encode(), "line 1"),
        (b'{"format_version": 2}\n', "upgrade"),
    ],
)
def test_damage_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_metrics(path)
