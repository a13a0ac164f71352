"""What only a real process shows: signals, pipes, terminals and start-up."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from command_line import MATMUL, SMALL, TOO_BIG

from tileproof.planner.search import solve
from tileproof.planner.tools.cli.app import run

COMMAND = [sys.executable, "-m", "tileproof"]


@pytest.mark.parametrize(
    ("words", "unused"),
    [("plan --help", {"ortools", "z3", "numpy"}), (f"plan {SMALL} --target h100", {"ml_dtypes", "torch"})],
)
def test_a_command_loads_nothing_slow_that_it_does_not_use(words, unused):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *words.split()]
    done = subprocess.run(command, capture_output=True, check=True)
    loaded = {line.split(b"|")[-1].strip().decode() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & unused


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "targets"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "targets", "--json"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"No space left" in done.stderr and b"Traceback" not in done.stderr


def test_ctrl_c_ends_a_command_that_is_busy(tmp_path):
    os.mkfifo(tmp_path / "shapes.csv")
    process = subprocess.Popen(
        [*COMMAND, "batch", str(tmp_path / "shapes.csv"), "-t", "h100", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    rows = "".join(f"{m},4096,4096\n" for m in range(1, 5000))
    (tmp_path / "shapes.csv").write_text(f"m,n,k\n{rows}")  # returns once the command is reading
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err, json.loads(out)["kind"]) == (130, b"error: interrupted\n", "interrupted")


def test_a_terminal_gets_colour():
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm"
    }
    words = f"check {MATMUL} -t l40s --lowering triton -s {TOO_BIG},tile_k=256".split()
    subprocess.run([*COMMAND, *words], stdout=theirs, env=environment)
    os.close(theirs)
    assert os.read(ours, 100).startswith(b"\x1b[1;31minfeasible")
    os.close(ours)


def test_a_crash_is_one_message_and_no_answer(monkeypatch, capsys):
    monkeypatch.delenv("TILEPROOF_DEBUG", raising=False)
    monkeypatch.setattr(solve, "plan", lambda *_, **__: 1 / 0)
    assert run(f"plan {MATMUL} -t h100 --json".split()) == 3
    out, err = capsys.readouterr()
    assert json.loads(out)["kind"] == "internal" and "ZeroDivisionError" in err and "Traceback" not in err
