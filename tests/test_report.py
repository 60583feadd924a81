import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from megatron_ext.cli import main
from megatron_ext.report import charts, heat_maps
from megatron_ext.report.layers import Incident, LayerHistory, LayerTable
from megatron_ext.report.page import render
from megatron_ext.report.runs import FIGURES, Curve, LoggedRun, read_runs
from megatron_ext.util.files import write_versioned
from megatron_ext.util.layer_log import NORMS


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.texts, self.links = source, [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)

    def row(self, heading, cells):
        start = self.texts.index(heading, self.texts.index("Training report")) + 1
        return self.texts[start : start + cells]


def make_run(folder, lines=(), starts=((0, {}),)):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    entries = [
        {"time": "noon", "step": step, "summary": {}, "flags": flags, "hosts": ["n1"]}
        for step, flags in starts
    ]
    write_versioned(folder / "run.json", 1, {"starts": entries})
    return folder


def report(tmp_path, *folders):
    assert main(["report", *map(str, folders), "--output", str(tmp_path / "out/page.html")]) == 0
    return Page((tmp_path / "out/page.html").read_text())


def test_a_live_run_with_an_overflow_and_a_restart(tmp_path):
    usual = dict.fromkeys(FIGURES, 4.0) | {"tokens_per_second": 1500}
    lines = [usual | {"step": 1}, usual | {"step": 2, "grad_norm": None, "valid_loss": 4.5}]
    run = make_run(tmp_path / "a", lines, [(0, {"--lr": "1"}), (1, {"--lr": "2"})])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    page = report(tmp_path, run)
    assert page.row("a", 7) == ["2", "4.0000", "4.5000", "4.0000 at 1", "1,500", "1", "1"]
    assert "--lr 1 → 2" in page.texts
    assert page.tags.count("svg") == len(FIGURES)
    assert page.links and all(link.startswith(("#", "data:")) for link in page.links)


def test_runs_of_one_name_stay_apart_and_differences_are_shaded(tmp_path):
    runs = [make_run(tmp_path / x / "run", starts=[(0, {"--lr": x, "--seed": "1"})]) for x in "xy"]
    assert [run.name for run in read_runs([*runs, runs[0]])] == ["x/run", "y/run"]
    page = report(tmp_path, *runs)
    assert page.row("--lr", 2) == ["x", "y"]
    assert re.findall('class="differs"><th>(.*?)<', page.source) == ["--lr"]


def test_a_run_without_a_step_or_a_finite_value(tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/train.log").touch()
    assert "Nothing has been logged yet." in report(tmp_path, tmp_path / "new").texts
    page = report(tmp_path, tmp_path / "new", make_run(tmp_path / "a", [{"step": 1, "loss": None}]))
    assert page.row("new", 1) == ["no step yet"]
    assert page.row("a", 2) == ["1", "not finite"]


def test_a_run_that_has_not_started_differs_from_nothing(tmp_path):
    started = make_run(tmp_path / "a", starts=[(0, {"--lr": "1"})])
    page = report(tmp_path, started, make_run(tmp_path / "b", starts=[]))
    assert "--lr" in page.texts and 'class="differs"' not in page.source


def test_text_stays_text(tmp_path):
    name, value = "<script>$\\x$ &amp;", '</td><img src="x">$a$'
    starts = [(0, {}), (0, {name: value})]
    page = report(tmp_path, make_run(tmp_path / name, [{"step": 1, "loss": 1}], starts))
    assert not {"script", "img"} & set(page.tags)
    assert name in page.texts and value in page.texts


def test_a_million_steps_stay_small_and_keep_their_spikes():
    values = np.random.default_rng(0).uniform(2, 3, 10**6)
    values[[123_457, 765_431]] = 40, 0.5
    values[5::100] = np.nan
    curve = Curve(np.arange(10.0**6), values)
    assert {123_457, 765_431} <= set(charts.extremes(curve.finite).steps)
    empty = dict.fromkeys(FIGURES, Curve(np.empty(0), np.empty(0)))
    page = Page(render([LoggedRun("long", empty | {"loss": curve}, [])]))
    assert len(page.source) < 150_000
    assert "log scale" in page.texts


def test_needs_no_torch(tmp_path):
    run = make_run(tmp_path / "a", [{"step": 1, "loss": 1}])
    code = "import sys; sys.modules['torch'] = None; from megatron_ext.cli import main"
    subprocess.run([sys.executable, "-c", f"{code}; main()", "report", run], cwd=tmp_path)
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "does not exist"),
        (".", "has no metrics.jsonl"),
        ("words", "step 7: loss must be a number"),
        ("damaged", "run.json is damaged"),
        ("damaged --output words/metrics.jsonl", "a run's own file"),
        ("damaged --output words", "is a folder"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "words", [{"step": 7, "loss": "low"}])
    write_versioned(make_run(tmp_path / "damaged") / "run.json", 1, {"starts": [3]})
    assert main(["report", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_losses_over_different_targets_get_a_warning(tmp_path, capsys):
    objectives = [
        "pairs, the prompt read both ways",
        "pairs, the prompt read causally",
        "no prefix",
    ]
    lines = [{"step": 1, "loss": 2.0, "target_tokens": 5, "loss/<R>": 3.0}]
    runs = [make_run(tmp_path / name, lines) for name in "abc"]
    for run, objective in zip(runs, objectives, strict=True):
        text = (run / "run.json").read_text()
        (run / "run.json").write_text(text.replace("{}", json.dumps({"objective": objective}), 1))
    page = report(tmp_path, *runs[:2])
    assert "Warning" not in page.source and not capsys.readouterr().err
    assert "Training loss: <R>" in page.texts
    argv = [*map(str, runs), "--x-axis=scored-tokens", f"--output={tmp_path}/tokens.html"]
    assert main(["report", *argv]) == 0
    source = (tmp_path / "tokens.html").read_text()
    for text in (source, capsys.readouterr().err):
        assert "They differ in objective (pairs | no prefix)" in text
    assert ">scored tokens<" in source and ">step<" not in source


def test_scored_tokens_are_summed_over_the_steps(tmp_path):
    lines = [{"step": s, "loss": 1.0, "target_tokens": n} for s, n in ((1, 5), (2, 7), (4, 10))]
    run = make_run(tmp_path / "a", [*lines, {"step": 3, "valid_loss": 1.0}], ((0, {}), (2, {})))
    (drawn,) = (each.along("scored-tokens") for each in read_runs([run]))
    assert drawn.curves["loss"].steps.tolist() == [5, 12, 32]
    assert drawn.curves["valid_loss"].steps.tolist() == [22]
    assert [start.step for start in drawn.starts] == [0, 12]


def test_operations_and_time_are_summed_too(tmp_path):
    work = {"loss": 1.0, "tokens": 100, "operations": 7e9}
    lines = [{"step": s, "tokens_per_second": n} | work for s, n in ((1, 10), (3, 50))]
    (run,) = read_runs([make_run(tmp_path / "a", lines, ((0, {}),))])
    assert run.along("operations").curves["loss"].steps.tolist() == [7e9, 21e9]
    assert run.along("time").curves["loss"].steps.tolist() == [10, 14]
    assert "seconds of training" in render([run], "time")


ROLLED_BACK = Path(__file__).parent / "fixtures/rolled-back"


@pytest.mark.parametrize("axis", ["step", "scored-tokens"])
def test_a_stored_run_shows_its_layers_and_its_rollback(axis):
    """It has no validation loss, and three heat maps each for the run and what it abandoned."""
    (run,) = read_runs([ROLLED_BACK])
    parts = ["embedding", "decoder.0", "decoder.1", "decoder.final_layernorm"]
    assert run.layers.tables["grad_norm"].parts == parts
    assert run.layers.tables["activation_rms"].steps.tolist() == [1, 10, 15, 20, 30, 50, 60]
    assert [(each.kind, each.step) for each in run.incidents][-3::2] == [
        ("spike", 38),
        ("rollback", 41),
    ]
    page = Page(render([run], axis))
    assert page.row("rolled-back", 9)[-2:] == ["2", "1"]
    assert page.tags.count("svg") == len(FIGURES) - 1 + 6 and "layer 1" in page.texts
    assert "rolled-back: steps 26 to 41, which it abandoned" in page.texts
    assert any(text.startswith("rolled back to step 25") for text in page.texts)
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_each_kind_of_event_is_marked_on_the_curves():
    (run,) = read_runs([ROLLED_BACK])
    axes = Figure().add_subplot()
    charts.mark_events(axes, run, (0, 60), "red")
    marks = {line.get_marker(): line.get_xdata().tolist() for line in axes.lines}
    assert marks == {"o": [14, 38], "D": [41], "<": [25]}
    assert axes.collections[0].get_paths()[0].get_extents().intervalx.tolist() == [32, 41]


def test_a_run_of_an_earlier_release_has_no_layers(tmp_path):
    page = report(tmp_path, ROLLED_BACK.with_name("v1") / "run")
    assert "No norms of layers are logged. See " in page.texts


def test_months_of_a_deep_model_stay_small_and_keep_their_spikes():
    steps, parts = np.arange(100.0, 10**6, 100), [f"decoder.{n}" for n in range(96)]
    values = np.random.default_rng(0).uniform(2, 3, (len(steps), 96))
    values[1234, 7], values[7654, 90] = 400, np.inf
    table = LayerTable(steps, parts, values)
    cells = heat_maps.columns(table, 0, 10**6)
    assert np.argwhere(cells > 3).tolist() == [[49, 7], [306, 90]]
    spikes = [Incident("spike", step, "noon", "a spike") for step in range(1, 10**6, 200)]
    curves = dict.fromkeys(FIGURES, Curve(np.empty(0), np.empty(0)))
    history = LayerHistory(0, dict.fromkeys(NORMS, table))
    assert len(render([LoggedRun("long", curves, [], spikes, history)])) < 700_000


def test_odd_norms_are_drawn_and_their_names_stay_text(tmp_path):
    name = "<script>$\\x$"
    norms = {"grad_norm": {name: None}, "weight_norm": {name: 0}, "activation_rms": {}}
    run = make_run(tmp_path / "a")
    (run / "layers.jsonl").write_text(json.dumps({"step": 1, **norms}) + '\n{"step": 2, "gr')
    page = report(tmp_path, run)
    assert "script" not in page.tags and page.texts.count(name) == 2


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("layers.jsonl", {"step": 3, "grad_norm": [1]}, "step 3: grad_norm must give a number"),
        ("layers.jsonl", {"step": 3, "format_version": 99}, "a later release"),
        ("layers-abandoned.jsonl", {"step": 3}, "has no to_step"),
    ],
)
def test_damaged_layers(tmp_path, capsys, name, line, message):
    (make_run(tmp_path / "a") / name).write_text(json.dumps(line) + "\n")
    assert main(["report", str(tmp_path / "a"), f"--output={tmp_path}/page.html"]) == 2
    assert message in capsys.readouterr().err
