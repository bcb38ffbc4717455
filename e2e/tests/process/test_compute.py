"""Compute weights and limits in the shipped guard, over the simulated driver."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.elastic_pool import ElasticPool, Program
from harness.workstation import watcher_in
from support import GIB, TRANCHE, until

START = """
import os, threading, time
from support.cuda import Cuda
cuda = Cuda()
time_slice = cuda.api.simulated_time_slice

def part_paused(seconds=1):
    "The part of the time that goes to waits which are too long for anything but a pause."
    paused, began = 0, time.monotonic()
    while (before := time.monotonic()) < began + seconds:
        cuda.must("cuCtxSynchronize")
        paused += (took := time.monotonic() - before) * (took > 0.015)
    return paused / (time.monotonic() - began)

def keep_working():
    def work():
        while not time.sleep(0.005):
            cuda.must("cuCtxSynchronize")
    threading.Thread(target=work, daemon=True).start()

def threads():
    return [open(f"/proc/self/task/{n}/comm").read().strip() for n in os.listdir("/proc/self/task")]
"""


def under(machine, flags, expression):
    """Evaluates it once the guard has taken charge of the context."""
    source = f"{START}\ntime.sleep(0.8)\nimport json\nprint(json.dumps({expression}))"
    done = machine.run(*flags, "--", sys.executable, "-c", source)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def set_faults(machine, *faults):
    lines = "".join(f"{card} {fault}\n" for card in (0, 1) for fault in faults)
    Path(machine.env["LD_LIBRARY_PATH"], "faults").write_text(lines)


@pytest.fixture
def pool(machine):
    """With no node around it. The test plays the agent."""
    card = Path(machine.env["LD_LIBRARY_PATH"], "libcudadebugger.so.1").read_text().split()[1]
    with ElasticPool(card, 4 * GIB, machine.env) as made:
        yield made


def give_time(pool, line):
    (pool.folder / "next").write_text(f"tranche-compute 1\n{line}\nend\n")
    (pool.folder / "next").rename(pool.folder / "compute")


def has_slice(program: Program, microseconds):
    return until(lambda: abs(program.run("time_slice()") / microseconds - 1) < 0.25, 20)


@pytest.mark.parametrize(
    ("weight", "microseconds"), [("30", 5994), (" 10", 2048), ("1", 272), ("100", 19805)]
)
def test_a_weight_sets_the_time_slice_and_pauses_nothing(machine, weight, microseconds):
    (time_slice, paused), said = under(
        machine, ["--compute-weight", weight], "[time_slice(), part_paused(0.5)]"
    )
    assert (time_slice, said) == (microseconds, "") and paused < 0.4


def test_a_command_with_neither_flag_gets_no_thread(machine):
    assert "tranche-compute" not in under(machine, ["--memory=1Gi"], "threads()")[0]
    assert "tranche-compute" in under(machine, ["--compute-weight=10"], "threads()")[0]


def test_a_limit_pauses_the_context_and_an_inner_run_cannot_undo_it(machine):
    inner = [TRANCHE, "run", "--compute-weight=100", "--compute-limit=100%"]
    flags = ["--compute-limit=25%", "--", *inner]
    (time_slice, paused), _ = under(machine, flags, "[time_slice(), part_paused()]")
    assert time_slice == 4 * 1973 + 75 and 0.6 < paused < 0.95


def test_a_command_whose_watcher_is_killed_runs_on_under_its_limit(machine):
    source = f"{START}\nprint(flush=True); input(); time.sleep(0.8); print(part_paused())"
    with machine.start("--compute-limit=25%", sys.executable, "-c", source) as job:
        job.stdout.readline()
        os.kill(watcher_in(machine.tmp), signal.SIGKILL)
        paused, _ = job.communicate("\n", timeout=30)
    assert 0.6 < float(paused) < 0.95


def test_limited_commands_get_different_windows_and_that_of_an_ended_one_returns(machine):
    show = ["--compute-limit=50%", "sh", "-c", 'grep "card 0" "${LD_PRELOAD%/*}/compute"; read _']

    def window_of(job):
        period, start, length = map(int, job.stdout.readline().split()[-3:])
        return {(start + time) % period for time in range(length)}

    def next_window():
        with machine.start(*show) as job:
            return window_of(job)

    # Every simulated machine has the same cards, and the last test's command may still have a window.
    until(lambda: "tranche-window" not in Path("/proc/net/unix").read_text())
    with machine.start(*show) as first, machine.start(*show) as second:
        windows = window_of(first), window_of(second)
        assert not windows[0] & windows[1] and next_window() not in windows
        first.kill()
        # The second of these starts as the first ends.
        until(lambda: next_window() == next_window() == windows[0], 20)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--compute-weight=0", "from 1 to 100"), ("--compute-limit=1", "write 100% or 1%")],
)
def test_a_bad_value_is_refused_with_the_fix(machine, flag, advice):
    done = machine.run(flag, "true")
    assert done.returncode == 2 and advice in done.stderr


def test_a_slice_is_divided_among_the_processes_that_have_work(pool):
    give_time(pool, "card 0 divided 7967 100000 0 100000")
    programs = [pool.start(START) for _ in range(3)]
    programs[0].run("keep_working()")
    has_slice(programs[0], 7967)
    programs[1].run("keep_working()")
    has_slice(programs[0], 4021)
    programs[1].kill()
    has_slice(programs[0], 7967)


def test_busy_processes_take_turns_and_the_turn_of_a_dead_one_returns(pool):
    give_time(pool, "card 0 turns 256 300000 0 300000")
    first, second = pool.start(START), pool.start(START)
    second.run("keep_working()")
    until(lambda: 0.35 < first.run("part_paused()") < 0.7, 20)
    second.kill()
    until(lambda: first.run("part_paused()") < 0.2, 20)


def test_a_damaged_or_deleted_file_changes_nothing_and_an_empty_one_ends_the_limit(pool):
    give_time(pool, "card 0 whole 512 100000 0 20000")
    program = pool.start(START)
    has_slice(program, 512)
    for damage in (lambda path: path.write_text("tranche-compute 1\ncard"), Path.unlink):
        damage(pool.folder / "compute")
        time.sleep(0.4)
        assert program.run("part_paused()") > 0.6
    give_time(pool, "")
    has_slice(program, 2048)
    until(lambda: program.run("part_paused(0.5)") < 0.2, 20)


def test_a_limited_process_is_parked_and_is_still_limited_when_it_wakes(pool):
    give_time(pool, "card 0 whole 512 100000 0 20000")
    program = pool.start(START)
    has_slice(program, 512)
    pool.park()
    pool.wake(program, "cuda.must('cuCtxSynchronize')")
    assert program.run("part_paused()") > 0.6 and program.said() == ""


def test_a_context_that_is_made_again_is_limited_again(machine):
    again = "cuda.must('cuDevicePrimaryCtxReset_v2', 0), cuda.use(0), time.sleep(0.8)"
    (*_, paused), said = under(machine, ["--compute-limit=20%"], f"[{again}, part_paused()]")
    assert paused > 0.6 and said == ""


def test_a_refusal_by_the_driver_is_said_once_and_the_program_runs_on(machine):
    set_faults(machine, "no-pausing")
    _, said = under(machine, ["--compute-limit=20%"], "part_paused(0.5)")
    assert said.count("compute limits do not apply") == 1


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("none", "work too."),
        ("no-slices", "do not work: the NVIDIA driver refused to change a time slice."),
        (
            "usual-slices",
            "do not work: the NVIDIA driver accepted a longer time slice, and did not apply it.",
        ),
        ("no-pausing", "do not work: the NVIDIA driver refused to pause a context."),
    ],
)
def test_the_self_test_checks_both_controls(machine, fault, outcome):
    set_faults(machine, fault)
    said = subprocess.check_output([TRANCHE, "self-test"], env=machine.env, text=True)
    assert said.splitlines()[-1] == f"Compute weights and limits {outcome}"
