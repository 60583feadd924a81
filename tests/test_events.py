"""The file of events, and the user's command that gets them."""

import json
import os
import random
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from launching import wait_until

from megatron_ext.util import notify, notify_runner
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import Events, read_events
from megatron_ext.util.files import locked
from megatron_ext.util.heartbeat import start_of

EXAMPLES = Path(__file__).parents[1] / "examples"


def notified(folder, command, kinds=("save",), message="saved"):
    """Emit events, wait for the commands, and return the warnings."""
    events, said = Events(folder, command), []
    events.say = said.append
    for step, kind in enumerate(kinds):
        events.emit(kind, step, message)
    events.close()
    return said


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_damage_loses_only_the_lines_that_it_touches(tmp_path):
    draw, path = random.Random(0), tmp_path / "events.jsonl"
    notified(tmp_path, None, ["save"] * 5)
    whole = path.read_bytes()
    for _ in range(200):
        kept = whole[: draw.randrange(len(whole))]
        junk = draw.choice([b"", b"\0" * 9, b"\xff\xfe", b"\n[1]\n", b'\n{"event": 3}\n'])
        path.write_bytes(kept + junk)
        Events(tmp_path).emit("spike", 9, "a\nb", loss=float("nan"))
        *earlier, last = read_events(tmp_path)
        assert kept.count(b"\n") <= len(earlier) <= kept.count(b"\n") + 1
        assert (last["message"], last["loss"]) == ("a\nb", None)
    path.write_text('{"format_version": 2}\n')
    with pytest.raises(UsageError, match=r"events\.jsonl has format version 2.*upgrade"):
        read_events(tmp_path)


def test_a_quick_command_gets_each_event_even_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "HEAD_START_SECONDS", 30)
    monkeypatch.setattr(notify, "CLOSE_SECONDS", 120)
    monkeypatch.chdir(tmp_path)
    Path("events.jsonl").symlink_to("/dev/full")
    kinds = ["start", "save", "save", "failure"]
    (warning,) = notified(Path(), "cat >> got", kinds)
    assert "No space left" in warning
    got = [json.loads(line) for line in lines(tmp_path / "got")]
    assert [(each["event"], each["run"]) for each in got] == [(x, str(tmp_path)) for x in kinds]


def test_a_command_is_no_part_of_the_job(tmp_path, monkeypatch):
    names = [
        "RANK",
        "LOCAL_RANK",
        "GROUP_WORLD_SIZE",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "SLURM_PROCID",
    ]
    for name in [*names, "SLURM_CONF"]:
        monkeypatch.setenv(name, "1")
    script = "import signal; print('blocked', len(signal.pthread_sigmask(0, [])))"
    command = f'env; ls -l /proc/$$/fd; exec {sys.executable} -S -c "{script}"'
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        with locked(tmp_path), open(tmp_path / "inheritable", "w") as file:
            os.set_inheritable(file.fileno(), True)
            assert notified(tmp_path, command) == []
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    log = lines(tmp_path / "notify.log")
    assert {"blocked 0", "SLURM_CONF=1"} <= set(log)
    assert not {f"{name}=1" for name in names} & set(log)
    assert not [line for line in log if line.endswith((".lock", "inheritable"))]


@pytest.mark.parametrize(
    ("command", "logged"),
    [("no-such-program", "status 127"), ("head -c 9000000 /dev/zero; exit 3", "status 3")],
)
def test_a_failure_is_said_once_and_output_is_bounded(tmp_path, command, logged):
    (warning,) = notified(tmp_path, command, ["save"] * 3, message="never read " * 20_000)
    log = tmp_path / "notify.log"
    assert str(log) in warning and log.read_text().count(logged) == 3
    assert log.stat().st_size < 4 * notify_runner.MAX_OUTPUT_BYTES


def test_hanging_commands_are_few_end_in_time_and_let_an_alarm_through(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "CLOSE_SECONDS", 1)
    monkeypatch.setattr(notify, "MAX_SECONDS", 3)
    monkeypatch.chdir(tmp_path)
    command = "cat >> got; sleep 100 & echo $! >> pids; wait"
    said = notified(tmp_path, command, ["save"] * 300 + ["failure"])
    assert "too slow" in said[0] and len(read_events(tmp_path)) == 301
    wait_until(lambda: (tmp_path / "notify.log").read_text().count("killed after 3 s") == 5)
    assert sorted(json.loads(x)["event"] for x in lines(Path("got"))) == ["failure", *["save"] * 4]
    wait_until(lambda: not any(start_of(int(pid)) for pid in lines(Path("pids"))))


def test_the_webhook_example_posts_and_reports_a_refusal(tmp_path, monkeypatch):
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) == 1 else 500)
            self.end_headers()

    command = f"{sys.executable} {EXAMPLES / 'notify_webhook.py'}"
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/secret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert notified(tmp_path, command, ["save", "rollback"], "went back") == []
        assert len(notified(tmp_path, command, ["finish"])) == 1
        server.shutdown()
    assert posts[0]["text"] == f"{tmp_path.name}: rollback at step 1: went back"
    log = (tmp_path / "notify.log").read_text()
    assert "500" in log and "secret" not in log
