"""`tranche run --summary`, which stays as the command's parent."""

import os
import pty
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from harness.workstation import ALICE, ROOT_USER, Job, Workstation, line
from support import TRANCHE, until

# It prints its process ID, and then the name of each signal that it gets.
LISTENER = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while True:
    print(signal.Signals(signal.sigwait(wanted)).name, flush=True)
"""


def listener(workstation: Workstation, before: str = "") -> tuple[Job, int]:
    job = workstation.start(ROOT_USER, "-m 1Gi --summary", sys.executable, "-c", before + LISTENER)
    return job, int(line(job.stdout) or "")


def state(pid: int) -> str:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


@pytest.mark.parametrize(
    "size, status, said",
    [
        ("2Gi", 124, "the job's peak was 2.1Gi on GPU 1. Suggested size: --memory 3Gi"),
        ("10Gi", 3, "it was refused more. Suggested size: --memory 13Gi"),
        ("30Gi", 3, "It asked for 30.1Gi in all, but the card has only 23.4Gi"),
        ("x", 2, "the job used no GPU memory"),
    ],
)
def test_it_prints_the_peak_and_a_size(
    workstation: Workstation, size: str, status: int, said: str
) -> None:
    command = ["timeout", "1", workstation.hold, size]
    done = workstation.tranche(ALICE, "run", "-m", "8Gi", "-g", "1", "--summary", *command)
    assert done.returncode == status and said in done.stderr.splitlines()[-1]
    until(lambda: os.listdir(workstation.tmp) == os.listdir(workstation.bookings) == [], 10)


def test_each_signal_arrives_once_whether_it_is_for_the_process_or_its_group(
    workstation: Workstation,
) -> None:
    job, _ = listener(workstation)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN):
        for send in (os.killpg, os.kill, os.kill, os.killpg):
            send(job.pid, number)
            assert line(job.stdout) == number.name
            assert line(job.stdout, 0.15) is None


def test_a_burst_of_signals_to_the_group_is_not_passed_on(workstation: Workstation) -> None:
    """Real-time signals are queued, so each can be counted."""
    job, _ = listener(workstation)
    for _ in range(50):
        os.killpg(job.pid, signal.SIGRTMIN)
        time.sleep(0.003)
    assert len(list(iter(lambda: line(job.stdout, 1), None))) == 50


def test_a_command_that_leaves_the_group_still_gets_its_signals(workstation: Workstation) -> None:
    job, _ = listener(workstation, "import os; os.setsid()")
    os.killpg(job.pid, signal.SIGTERM)
    assert (line(job.stdout), line(job.stdout, 0.3)) == ("SIGTERM", None)


def test_ctrl_c_arrives_once(workstation: Workstation) -> None:
    pid, terminal = pty.fork()
    if pid == 0:
        command = [TRANCHE, "run", "-m", "1Gi", "--summary", sys.executable, "-c", LISTENER]
        os.execve(TRANCHE, command, workstation.env)
    with open(terminal, "r+b", buffering=0) as screen:
        assert line(screen)
        screen.write(b"\x03")
        lines = (line(screen), line(screen, 0.5))
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    assert "SIGINT" in (lines[0] or "") and lines[1] is None


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_both_stop_and_continue(workstation: Workstation, send: Callable[[int, int], None]) -> None:
    job, command = listener(workstation)
    for _ in range(2):
        send(job.pid, signal.SIGTSTP)
        until(lambda: state(job.pid) == state(command) == "T", 5, 0.02)
        send(job.pid, signal.SIGCONT)
        until(lambda: "T" not in (state(job.pid), state(command)), 5, 0.02)
    job.terminate()
    assert line(job.stdout) == "SIGTERM"


@pytest.mark.parametrize("name", ["TERM", "INT", "SEGV", "PIPE", "KILL"])
def test_it_ends_as_the_command_did(workstation: Workstation, name: str) -> None:
    done = workstation.tranche(ALICE, "run", "-m1Gi", "--summary", "sh", "-c", f"kill -{name} $$")
    assert done.returncode == -signal.Signals[f"SIG{name}"] and "used no GPU" in done.stderr


def test_killing_the_parent_kills_the_command(workstation: Workstation) -> None:
    job, _ = listener(workstation)
    assert workstation.tranche(ROOT_USER, "resize", str(job.pid), "-m", "2Gi").returncode == 0
    job.kill()
    assert line(job.stdout) == ""
    until(lambda: os.listdir(workstation.tmp) == os.listdir(workstation.bookings) == [], 10)


@pytest.mark.parametrize("setup", ["true", "trap '' PIPE HUP CHLD", "exec <&- 2>&- 7</dev/null"])
def test_the_command_inherits_what_it_would_without_a_parent(
    workstation: Workstation, setup: str
) -> None:
    for command in ("ls /proc/self/fd/", "grep -E '^Sig(Ign|Blk)' /proc/self/status"):
        bare, limited = (
            subprocess.check_output(
                ["bash", "-c", f"{setup}; {run} {command}"], env=workstation.env
            )
            for run in ("", f"{TRANCHE} run -m 1Gi --summary --wait")
        )
        assert limited == bare != b""


def test_a_stream_that_the_command_closes_ends_for_its_reader(workstation: Workstation) -> None:
    job = workstation.start(ALICE, "-m 1Gi --summary", "sh", "-c", "exec >&-; read line")
    assert line(job.stdout) == "" and job.poll() is None
