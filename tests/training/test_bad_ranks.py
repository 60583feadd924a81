"""The rank that hangs, dies or is slow is named, and those that only wait for it are not."""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from launching import SMALL, start

from megatron_ext.training.callbacks.stragglers import Place, find_slow
from megatron_ext.training.processes.blame import Answer, judge
from megatron_ext.training.processes.roll_call import RollCall
from megatron_ext.util.events import read_events

slow, long = pytest.mark.slow, pytest.mark.long
HOST = socket.gethostname()
SHORT = "--num-layers 2 --eval-iters 0"
IMPATIENT = f"{SHORT} --distributed-timeout-seconds-after-init 4"


def wait_for_a_message():
    torch.distributed.recv(torch.zeros(1), 1 - int(os.environ["RANK"]), tag=7)


FAULTS = {
    "hang": lambda: signal.sigwait({signal.SIGALRM}),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raise": lambda: 1 / 0,
    "deadlock": wait_for_a_message,
}


def with_a_fault(argv):
    """The last argument is `fault:ranks`. It strikes in step 3, and `slow` in each micro-batch."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    fault, victims = argv.pop().split(":")

    class Fault(Callback):
        def on_train_step_start(self, context):
            if os.environ["RANK"] not in victims or context.train_state.iteration != 2:
                return
            if fault == "slow":
                context.model[0].register_forward_pre_hook(lambda *_: time.sleep(0.2))
            else:
                FAULTS[fault]()

    return main(argv, callbacks=[Fault()])


def with_a_file_system_that_remembers_missing_names(argv):
    """NFS does so for up to a minute, unless the folder is listed."""
    exists, missing = Path.exists, set()

    def cached(path, **options):
        if "roll_calls" in path.parts and not exists(path):
            missing.add(path)
        return path not in missing and exists(path, **options)

    def looked_too_early(self, *args):
        stock(self, *args)
        self._folder.exists()

    Path.exists, stock, RollCall.__init__ = cached, RollCall.__init__, looked_too_early
    return with_a_fault(argv)


def with_a_hang_in_the_first_step(argv):
    """A thread stirs beside it, as the loader's does that pins memory on a GPU."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main
    from megatron_ext.training.processes import watchdog

    def stir():
        for _ in itertools.count():
            time.sleep(0.01)

    class Hang(Callback):
        def on_train_start(self, context):
            threading.Thread(target=stir, daemon=True).start()
            watchdog.PATIENCE = 0.05
            context.model[0].register_forward_pre_hook(lambda *_: FAULTS["hang"]())

    return main(argv, callbacks=[Hang()])


def test_a_hang_in_the_first_step_is_caught_beside_a_busy_thread(tmp_path, corpus):
    flags = f"{SHORT} --distributed-timeout-minutes 1"
    start(tmp_path, flags, corpus=corpus, main=with_a_hang_in_the_first_step).wait(60)
    assert [event["step"] for event in found(tmp_path, "hang")] == [1]


def test_a_sound_rank_answers_though_nfs_hides_the_roll_call(tmp_path, corpus):
    main = with_a_file_system_that_remembers_missing_names
    result = run(tmp_path, f"{SHORT} --distributed-timeout-minutes 1 kill:1", corpus, 4, main)
    assert_named(tmp_path, result.output, "crash", [1], "as if killed")


def run(folder, flags, corpus, ranks, main=with_a_fault):
    return start(folder, flags, corpus=corpus, ranks=ranks, main=main).wait(120)


def found(folder, *kinds):
    return [event for event in read_events(folder) if event["event"] in kinds]


def assert_named(folder, output, kind, ranks, words):
    (event,) = found(folder, "hang", "crash")
    assert (event["event"], event["ranks"], event["step"]) == (kind, ranks, 3), event
    assert event["hosts"] == ([HOST] if ranks else [])
    assert words in event["message"]
    assert ("only waited for it" in event["message"]) == bool(ranks)
    for text in (output, (folder / "train.log").read_text()):
        assert text.count("error: ") == 1 and event["message"] in text, text[-3000:]


@pytest.mark.parametrize(
    ("fault", "victim", "layout", "ranks", "kind", "words"),
    [
        ("hang", 1, "", 2, "hang", "hung outside any collective"),
        ("kill", 1, "PP 3 --num-layers 3", 3, "crash", "died without an error"),
        ("raise", 1, "TP 2", 2, "crash", "died of ZeroDivisionError"),
        pytest.param("stop", 0, "", 2, "hang", "hung, and gave no answer", marks=slow),
        pytest.param("kill", 0, "--sharding full", 2, "crash", "died without", marks=slow),
        pytest.param("hang", 2, "TP 2 PP 2", 4, "hang", "hung outside", marks=long),
        pytest.param("hang", 0, "--sharding full", 2, "hang", "hung outside", marks=long),
        pytest.param("hang", 1, "--engine deepspeed", 2, "hang", "hung outside", marks=long),
    ],
)
def test_the_failed_rank_is_named_once(tmp_path, corpus, fault, victim, layout, ranks, kind, words):
    """No launcher is here to kill a stopped rank. Rank 0 also hosts the store."""
    result = run(tmp_path, f"{IMPATIENT} {layout} {fault}:{victim}", corpus, ranks)
    assert 0 not in result.statuses
    assert_named(tmp_path, result.output, kind, [victim], f"rank {victim} on {HOST} {words}")
    assert result.output.count("Traceback") == (fault == "raise")
    if fault == "hang":
        assert "signal.sigwait" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise", "crash", "every rank died of ZeroDivisionError"),
        pytest.param("deadlock", "hang", "none can be blamed", marks=slow),
    ],
)
def test_a_failure_of_all_ranks_blames_none(tmp_path, corpus, fault, kind, words):
    result = run(tmp_path, f"{IMPATIENT} {fault}:01", corpus, 2)
    assert result.statuses == [1, 1]
    assert_named(tmp_path, result.output, kind, [], words)


def killed_while_the_other_notices_nothing(argv):
    """As under NCCL, where a collective with a dead partner need not fail."""
    if os.environ["RANK"] == "0":
        FAULTS["kill"] = FAULTS["hang"]
    return with_a_fault(argv)


@slow
def test_a_death_is_noticed_long_before_the_timeout(tmp_path, corpus):
    result = run(tmp_path, f"{SHORT} kill:01", corpus, 2, killed_while_the_other_notices_nothing)
    assert_named(tmp_path, result.output, "crash", [1], f"rank 1 on {HOST} died")


@long
def test_torchruns_sigterm_does_not_cut_the_message_short(tmp_path, corpus):
    script, folders = tmp_path / "train.py", [os.path.dirname(__file__), *sys.path]
    script.write_text(
        f"import sys; sys.path[:0] = {folders!r}\nfrom test_bad_ranks import with_a_fault\n"
        "sys.exit(with_a_fault(sys.argv[1:]))"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = [*f"{SMALL} {SHORT}".split(), "--corpus", corpus, "--run-dir", tmp_path, "kill:0"]
    result = subprocess.run([*torchrun, script, *flags], capture_output=True, text=True)
    assert result.returncode and f"error: at step 3, rank 0 on {HOST} died" in result.stderr


def saving_slowly_then_never(argv):
    """Rank 0 takes long over the first background save, and hangs in the second."""
    from megatron_ext.checkpoint import folders

    mark_latest = folders.mark_latest

    def slowly(root, step):
        for _file in range(45 if step == 1 else 0):
            time.sleep(0.1)
        return mark_latest(root, step) if step == 1 else FAULTS["hang"]()

    folders.mark_latest = slowly
    return with_a_fault(argv)


@slow
def test_a_background_save_counts_as_work_until_it_hangs(tmp_path, corpus):
    flags = f"""{SHORT} --train-iters 3 --async-save --save-interval 1
        --distributed-timeout-seconds-after-init 1 none:"""
    result = run(tmp_path, flags, corpus, 2, saving_slowly_then_never)
    assert [event["step"] for event in found(tmp_path, "save")] == [1]
    assert_named(tmp_path, result.output, "hang", [0], "hung outside any collective")
    assert "in slowly" in (tmp_path / "train.log").read_text()


def test_one_of_512_ranks_is_told_from_the_rest_whatever_they_met():
    hosts, chance = [f"n{rank // 4}" for rank in range(512)], random.Random(0)
    lost = Answer.after(RuntimeError("[/gloo/transport/tcp/pair.cc:5] Connection closed by peer"))
    for culprit in chance.sample(range(512), 20):
        others = {rank: chance.choice([Answer(True), lost]) for rank in range(512)}
        del others[culprit]
        for own, gone, word in [
            ({}, [], "hung"),
            ({}, [culprit], "died"),
            ({culprit: Answer(False)}, [], "hung"),
            ({culprit: Answer.after(OSError("disk"))}, [], "died"),
        ]:
            verdict = judge(others | own, gone, hosts)
            assert verdict.ranks == [culprit]
            assert verdict.message.startswith(f"rank {culprit} on {hosts[culprit]} {word}")
        assert judge(others | {culprit: lost}, [], hosts).ranks == []
    assert "and 503 more hung" in judge({0: Answer(True)}, [], hosts).message


@pytest.mark.parametrize(
    ("layout", "ranks", "victim"),
    [
        ("--log-straggler --log-interval 5", 2, 1),
        pytest.param("TP 2", 2, 0, marks=slow),
        pytest.param("PP 2", 2, 0, marks=slow),
        pytest.param("TP 2 PP 2 --sequence-parallel", 4, 3, marks=long),
        pytest.param("--sharding full", 2, 0, marks=long),
        pytest.param("--engine deepspeed", 2, 1, marks=long),
    ],
)
def test_a_slowed_rank_is_named_once(tmp_path, corpus, layout, ranks, victim):
    flags = f"{SHORT} --train-iters 11 --micro-batch-size 6 {layout} slow:{victim}"
    output = run(tmp_path, flags, corpus, ranks).check().output
    (event,) = found(tmp_path, "straggler")
    assert (event["ranks"], event["hosts"]) == ([victim], [HOST])
    assert output.count(f"rank {victim} on {HOST} is slow and keeps the others waiting") == 1
    assert output.count(f"most work: rank {victim} on") == 2 * ("--log-straggler" in layout)


@slow
def test_a_stage_with_more_work_is_no_straggler(tmp_path, corpus):
    """Both stages hold the embedding, and the last multiplies by it. A pause adds to that."""
    flags = f"{SHORT} PP 2 --train-iters 8 --vocab-size 40000 --log-straggler --log-interval 1"
    output = run(tmp_path, f"{flags} slow:1", corpus, 2).check().output
    assert "most work: rank 1" in output and not found(tmp_path, "straggler")


def test_slow_ranks_are_found_among_unequal_stages():
    places = [
        Place(stage, 0, size) for stage, size in enumerate([12, 10, 10, 30]) for _ in range(4)
    ]
    chance = random.Random(0)
    for rank in range(16):
        times = [place.parameters * chance.uniform(0.95, 1.05) for place in places]
        assert not find_slow(times, places, 32, True)
        times[rank] *= 1.6
        assert list(find_slow(times, places, max(times), True)) == [rank]
    whole_stage = [100 if place.stage == 1 else place.parameters for place in places]
    assert list(find_slow(whole_stage, places, 100, True)) == [4, 5, 6, 7]
    assert not find_slow(whole_stage, places, 100, False)
