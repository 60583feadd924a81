"""A run keeps its course when its batch, length or layout changes, and when it is requeued."""

import errno
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from launching import numbers, pretrain, refusal, start, steps, train, wait_until, weights
from planting import plant, with_bad_batches

from megatron_ext import cli
from megatron_ext.checkpoint.folders import find_checkpoint, saved_steps
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.data.tracing import trace
from megatron_ext.models import load_model
from megatron_ext.training.health.way_back import Rollback, command_for
from megatron_ext.util import layer_log
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import read_events

slow = pytest.mark.slow
BASE = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --eval-iters 0
    --split 90,10,0 --log-interval 1 --prefix-from 0"""
FIRST = "--train-iters 40 --global-batch-size 4 --lr 3e-3 --save-interval 10"


def go(run, flags, corpus, **options):
    return train(run, flags, corpus=corpus, base=BASE, **options)


def rates(run):
    return [line["lr"] for line in steps(run)]


def stored(run):
    return read_manifest(find_checkpoint(run)).training


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("finished")
    go(folder, FIRST, corpus)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_larger_batch_keeps_the_budget_and_the_rate_of_each_sample(finished, run, corpus):
    go(run, f"{FIRST} --ckpt-step 20 --global-batch-size 8", corpus)
    assert rates(run) == rates(finished)[:20] + rates(finished)[20::2]
    assert stored(run).consumed_samples == 160


def test_a_resume_keeps_each_flag_of_the_course_that_it_leaves_out(finished, run, corpus):
    go(run, "--ckpt-step 20", corpus)
    assert numbers(run) == numbers(finished)


@pytest.mark.parametrize(
    ("flags", "step", "last"),
    [
        ("--ckpt-step 20 --train-iters 80", 20, 80),
        ("--ckpt-step 20 --train-iters 30", 20, 30),  # annealing from a middle checkpoint
        ("--ckpt-step 30 --train-samples 200 --global-batch-size 8", 30, 40),
        ("--train-iters 60", 40, 60),
    ],
)
def test_another_length_goes_on_from_the_rate_and_ends_at_the_lowest(
    finished, run, corpus, flags, step, last
):
    go(run, flags, corpus)
    expected = [*rates(finished), 3e-4][step]
    assert len(rates(run)) == last and rates(run)[step] == pytest.approx(expected)
    assert rates(run)[step:] == sorted(rates(run)[step:], reverse=True)
    assert rates(run)[-1] < 4e-4


def test_the_rate_jumps_only_when_that_is_asked_for(run, tmp_path, corpus):
    go(run, "--train-iters 80 --override-opt-param-scheduler", corpus)
    go(tmp_path / "long", f"{FIRST} --train-iters 80", corpus)
    assert rates(run)[40:] == rates(tmp_path / "long")[40:]
    go(tmp_path / "zero", f"{FIRST} --train-iters 4 --min-lr 0", corpus)
    message = refusal(tmp_path / "zero", "--train-iters 8", corpus=corpus, base=BASE)
    assert "learning rate has fallen to 0" in message


def test_the_optimizer_is_reset_once(finished, tmp_path, corpus):
    flags = f"--load {finished} --ckpt-step 20 --no-load-optim"
    go(tmp_path / "whole", flags, corpus)
    for _ in range(2):
        go(tmp_path / "parts", f"{flags} --exit-interval 10", corpus)
    assert numbers(tmp_path / "parts") == numbers(tmp_path / "whole") != numbers(finished)[20:]


def test_a_fine_tune_moves_with_its_base(finished, tmp_path, corpus):
    shutil.copytree(finished, tmp_path / "here" / "base")
    for place in ("here", "there"):
        flags = f"--pretrained-checkpoint {tmp_path / place / 'base'} --exit-interval 1"
        go(tmp_path / place / "tuned", f"{flags} --train-iters 2", corpus)
        shutil.copytree(tmp_path / "here", tmp_path / "there", dirs_exist_ok=place == "there")
    assert saved_steps(tmp_path / "there" / "tuned" / "checkpoints") == [1, 2]


def rows_of(run, first, last):
    return [row["token_ids"] for step in range(first, last + 1) for row in trace(run, step)]


def test_a_next_phase_goes_on_in_the_data(finished, tmp_path, corpus):
    flags = f"--pretrained-checkpoint {finished} --ckpt-step 10 --global-batch-size 4"
    go(tmp_path / "same", f"{flags} --train-iters 5", corpus)
    assert rows_of(tmp_path / "same", 1, 5) == rows_of(finished, 11, 15)

    longer = "--train-iters 5 --seq-length 32"
    output = start(tmp_path / "long", f"{flags} {longer}", corpus=corpus, base=BASE).wait().output
    go(tmp_path / "new", f"{longer} --global-batch-size 4", corpus)
    assert rows_of(tmp_path / "long", 1, 1) != rows_of(tmp_path / "new", 1, 1)
    rows = int(output.partition(" rows, ")[0].split()[-1])
    epochs = float(output.partition(" rows, ")[2].split()[0])
    assert epochs == pytest.approx(2 * 20 / rows, rel=0.02)  # each phase read 640 tokens


def watching(argv):
    """Log each step's samples and rate. `--kill N` kills the job as step N begins."""
    import torch.distributed as dist
    from megatron.training.callbacks import Callback

    from megatron_ext.data.dataset import Samples
    from megatron_ext.pretrain import main
    from megatron_ext.training.step import ForwardStep

    *argv, _, bad_sample, _, kill_at = argv
    if int(bad_sample):
        plant("nan", int(bad_sample) + 1, int(bad_sample) + 1, rows=1)
    log, read, fetch, forward = {}, [], Samples.__getitems__, ForwardStep.__call__
    Samples.__getitems__ = lambda self, x: (read.append(list(x)), fetch(self, x))[1]

    def noting(self, batches, model):
        batch = next(batches)
        log["samples"] += read[-1]
        log["tokens"] |= dict(zip(read[-1], batch.tokens.tolist(), strict=True))
        return forward(self, iter([batch]), model)

    ForwardStep.__call__ = noting

    class Watch(Callback):
        def on_train_step_start(self, context):
            if context.train_state.iteration + 1 == int(kill_at):
                os.kill(os.getpid(), signal.SIGKILL)
            lr = context.optimizer.param_groups[0]["lr"]
            log.update(step=context.train_state.iteration + 1, lr=lr, samples=[], tokens={})

        def on_train_step_end(self, context):
            logs = [None] * dist.get_world_size()
            dist.all_gather_object(logs, log)
            samples = sorted({index for each in logs for index in each["samples"]})
            tokens = {index: row for each in logs for index, row in each["tokens"].items()}
            line = log | {"samples": samples, "tokens": [tokens[index] for index in samples]}
            if dist.get_rank() == 0:
                with Path(argv[argv.index("--run-dir") + 1], "watched").open("a") as file:
                    print(json.dumps(line), file=file)

    return main(argv, callbacks=[Watch()])


def watch(run, flags, corpus, bad_sample=0, kill_at=0, ranks=1):
    flags += f" --num-workers 0 --bad {bad_sample} --kill {kill_at}"
    return start(run, flags, corpus=corpus, base=BASE, ranks=ranks, main=watching).wait()


def timeline(run):
    """Return the steps that count: one that is taken again replaces itself and all later ones."""
    kept = []
    for line in map(json.loads, (run / "watched").read_text().splitlines()):
        kept = [*(each for each in kept if each["step"] < line["step"]), line]
    return kept


def test_a_rollback_over_a_change_of_batch_skips_the_bad_samples(tmp_path, corpus):
    flags = (
        f"{FIRST} --train-iters 80 --on-divergence rollback --spike-patience 4 --save-interval 20"
    )
    watch(tmp_path, f"{flags} --exit-interval 40", corpus, 185).check()
    watch(tmp_path, f"{flags} --global-batch-size 8 --keep-checkpoints 2", corpus, 185).check()
    (event,) = [each for each in read_events(tmp_path) if each["event"] == "rollback"]
    # The bad sample is in step 44 as numbered then, and in step 34 from step 20 on.
    assert (event["to_step"], event["first_skipped"], event["last_skipped"]) == (20, 29, 37)
    trained = [index for line in timeline(tmp_path) for index in line["samples"]]
    assert trained == [*range(144), *range(216, 320)]
    assert 185 in [row["index"] for row in trace(tmp_path, 34)]


def test_no_checkpoint_is_given_up_for_a_step_that_the_layout_cannot_take(tmp_path, corpus):
    flags = f"{FIRST} --global-batch-size 8 --rampup-batch-size 2 6 30 --on-divergence rollback"
    flags += " --keep-checkpoints 9"
    watch(tmp_path, f"{flags} --exit-interval 20", corpus, 75).check()
    watch(tmp_path, f"{flags} --micro-batch-size 8 --save-interval 100", corpus, 75).check()
    assert [x["to_step"] for x in read_events(tmp_path) if x["event"] == "rollback"] == [20]
    assert saved_steps(tmp_path / "checkpoints") == [10, 20, 40]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in (1, 2, 3))])
def test_any_sequence_of_changes_trains_each_sample_once(tmp_path, corpus, seed):
    draw, budget, milestones = random.Random(seed), 480, set()
    bad_sample, step = draw.randrange(120, 240), 0
    common = "--lr 3e-3 --on-divergence rollback --spike-patience 4 --keep-checkpoints 1"
    for leg in range(6):
        budget += draw.choice([0, 0, 96, 240]) * (0 < leg < 5)
        interval, size = draw.choice([10, 15, 20]), draw.choice([4, 8, 12])
        ranks, layout = draw.choice([(1, ""), (2, "TP 2"), (2, "PP 2"), (2, "--sharding full")])
        flags = f"{common} {layout} --train-samples {budget} --global-batch-size {size}"
        flags += f" --save-interval 5 --save-retain-interval {interval}"
        kill_at = step + draw.randrange(6, 16) if leg < 5 else 0
        if leg < 5 and draw.random() < 0.4:
            flags, kill_at = f"{flags} --exit-interval {kill_at}", 0
        before = saved_steps(tmp_path / "checkpoints")
        earlier = len(read_events(tmp_path))
        result = watch(tmp_path, flags, corpus, bad_sample, kill_at, ranks)
        assert set(result.statuses) <= {0, -signal.SIGKILL, 1}, result.output
        for event in read_events(tmp_path)[earlier:]:
            if event["event"] == "rollback":  # the steps after it are trained anew
                milestones = {each for each in milestones if each <= event["to_step"]}
            elif event["event"] == "save" and event["step"] % interval == 0:
                milestones.add(event["step"])
        step = max(saved_steps(tmp_path / "checkpoints"))
        assert milestones <= set(saved_steps(tmp_path / "checkpoints")), before
    result.check()
    lines, training = timeline(tmp_path), stored(tmp_path)
    skipped = {
        step
        for _, first, last, _ in training.health["rollbacks"]
        for step in range(first, last + 1)
    }
    assert skipped and [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    expected = [
        [] if x["step"] in skipped else [*training.course.samples_of(x["step"])] for x in lines
    ]
    assert [line["samples"] for line in lines] == expected
    assert budget <= training.course.samples_after(len(lines)) < budget + 12
    assert bad_sample not in itertools.chain(*expected)
    # No step moves the rate by more than a step of the largest batch does in the warm-up.
    steepest = 3e-3 * 12 / (0.15 * 480)
    jumps = [b["lr"] - a["lr"] for a, b in itertools.pairwise(lines)]
    warm = next(at for at, jump in enumerate(jumps) if jump < 0)
    assert max(jumps) <= 1.001 * steepest and max(jumps[warm:]) < 1e-12 and min(jumps) > -2e-4
    for line in lines[::7]:
        if line["samples"]:
            assert [row[:-1] for row in rows_of(tmp_path, *[line["step"]] * 2)] == line["tokens"]


def test_samples_names_the_documents_of_a_mixture(tmp_path, corpus, more_stories, capsys):
    flags = f"--corpus 0.5 {corpus} 0.5 {more_stories} --train-iters 3 --global-batch-size 4"
    watch(tmp_path, flags, None).check()
    assert cli.main(["samples", str(tmp_path), "--step", "2", "--json"]) == 0
    samples = json.loads(capsys.readouterr().out)["samples"]
    assert [each["token_ids"][:-1] for each in samples] == timeline(tmp_path)[1]["tokens"]
    assert {each["corpus"] for each in samples} == {"corpus", "more"}
    stories = (corpus.parent / "stories.txt").read_text().splitlines()
    for each in [each for each in samples if each["corpus"] == "corpus"]:
        whole = [stories[number] for number in each["documents"][1:-1]]
        assert all(text in each["text"] for text in whole)
        assert each["text"].split()[1] in " ".join(stories[n] for n in each["documents"])
    assert cli.main(["samples", str(tmp_path), "--step", "4"]) == 2
    assert "steps 1 to 3" in capsys.readouterr().err


@pytest.mark.parametrize("notify", [["--notify", "X=hush y"], ["--notify=X=hush y"], []])
def test_the_way_back_repeats_no_notify_command(monkeypatch, notify):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", *notify])
    message = command_for(Rollback(10, 11, 12, 1), (), has_checkpoint=True)
    assert "hush" not in message and ("train.py" in message) == (not notify)
    assert "--ckpt-step 10 --iterations-to-skip 11 12" in message


def test_no_command_takes_the_ruined_checkpoint_of_a_diverged_run(tmp_path, corpus, capsys):
    run = tmp_path / "run"
    flags = "--train-iters 80 --lr 1e-2 --save-interval 2 --spike-patience 4"
    job = start(run, f"{flags} noise:37:45", corpus=corpus, main=with_bad_batches)
    assert "diverged" in job.wait().output
    for command in (
        f"export {run} --output {tmp_path}/out",
        f"eval {run}",
        f"generate {run} --prompt a",
    ):
        assert cli.main(command.split()) == 2
        assert "last healthy one is" in capsys.readouterr().err
    assert "diverged" in refusal(tmp_path / "next", f"--pretrained-checkpoint {run}", corpus=corpus)
    with pytest.raises(UsageError, match="iter_0000026"):
        load_model(run)
    assert weights(run / "checkpoints" / "iter_0000038").isfinite().all()


@pytest.mark.parametrize(
    "flags", ["--sharding full --fp16", pytest.param("--engine deepspeed --fp16", marks=slow)]
)
def test_the_norm_is_logged_without_clipping_and_the_embedding_is_spared(tmp_path, corpus, flags):
    common = """--train-iters 4 --embedding-init-method-std 1 --weight-decay 50 --lr 1e-3
        --lr-decay-style constant --lr-warmup-iters 0 --log-layers-interval 1"""
    expected = go(tmp_path / "plain", f"{common} --clip-grad 1e9 PP 2", corpus, ranks=2)
    found = go(
        tmp_path / "run", f"{common} --clip-grad 0 {flags} --loss-scale 1024", corpus, ranks=2
    )
    assert [x["grad_norm"] for x in found] == pytest.approx(
        [x["grad_norm"] for x in expected], 0.02
    )
    first, *_, last = (
        json.loads(line)["weight_norm"] for line in (tmp_path / "run" / layer_log.FILE).open()
    )
    assert last["embedding"] / first["embedding"] == pytest.approx(1, abs=0.005)
    assert last["decoder.0"] < first["decoder.0"]
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(tmp_path / "plain"), rtol=0, atol=0.01
    )


def without_file_locks(argv):
    import filelock

    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "no locks")

    filelock.FileLock.acquire = unsupported
    return pretrain(argv)


def test_without_file_locks_the_heartbeat_keeps_a_second_job_out(tmp_path, corpus):
    options = {"corpus": corpus, "base": BASE, "main": without_file_locks}
    first = start(tmp_path, "--train-iters 100000", **options)
    wait_until((tmp_path / "run.json").exists)
    try:
        assert "in use by another job" in refusal(tmp_path, "--train-iters 100000", **options)
    finally:
        (tmp_path / "STOP").touch()
    first.wait().check()
    (tmp_path / "STOP").unlink()
    start(tmp_path, "--exit-interval 1", **options).wait().check()


def noting_the_cache(argv):
    os.environ.pop("TRITON_CACHE_DIR", None)
    status = pretrain(argv)
    print(f"cache=<{os.environ['TRITON_CACHE_DIR']}>")
    return status


def test_each_rank_compiles_into_a_cache_of_its_own(tmp_path, corpus):
    job = start(tmp_path, "--train-iters 1", corpus=corpus, ranks=2, main=noting_the_cache)
    caches = set(re.findall(r"cache=<(.*?)>", job.wait().check().output))
    assert len(caches) == 2 and not any(str(Path.home()) in each for each in caches)


def test_a_split_with_a_word_in_it_is_refused(tmp_path, corpus):
    assert "--split must be" in refusal(tmp_path, "--split 1,x", corpus=corpus)
