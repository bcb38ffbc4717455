"""`tranche resize`."""

import os
import shutil
import signal
import sys

import pytest

from harness.workstation import ALICE, BOB, ROOT_USER, Job, Workstation, line, watcher_in
from support import GIB, MIB, until

# Like a notebook's kernel, it evaluates each line that it is sent.
KERNEL = """
import subprocess, sys
from support import GIB
from support.cuda import Cuda
cuda = Cuda()
print(flush=True)
for cell in sys.stdin:
    print(eval(cell), flush=True)
"""


def evaluate(kernel: Job, cell: str) -> str | None:
    assert kernel.stdin
    kernel.stdin.write(f"{cell}\n".encode())
    return line(kernel.stdout)


def start_kernel(workstation: Workstation, flags: str) -> Job:
    # The tests' Python may be where only root can reach it.
    return workstation.running(ROOT_USER, flags, sys.executable, "-c", KERNEL)


def test_a_running_process_grows_and_shrinks(workstation: Workstation) -> None:
    kernel = start_kernel(workstation, "-m 2Gi --gpu 0 --name notebook")
    assert evaluate(kernel, "cuda.alloc(6 * GIB)") == "None"
    grown = workstation.tranche(ROOT_USER, "resize", "--name", "notebook", "--memory", "50%")
    assert "now has a limit of 11.7Gi" in grown.stdout, grown.stderr
    assert evaluate(kernel, "bool(block := cuda.alloc(6 * GIB))") == "True"
    assert workstation.booked_mib() == [12000, 0]

    shrunk = workstation.tranche(ROOT_USER, "resize", str(kernel.pid), "-m", "1Gi")
    assert "still holds 6.1Gi" in shrunk.stdout
    assert evaluate(kernel, "cuda.alloc(GIB // 8)") == "None"
    assert workstation.booked_mib() == [6144 + 72, 0]
    waiting = workstation.queued(BOB, "-m 20Gi --gpu 0")
    evaluate(kernel, "cuda.free(block)")
    assert line(waiting.stdout) == "0"


def test_a_job_resizes_itself_against_the_whole_card(workstation: Workstation) -> None:
    kernel = start_kernel(workstation, "-m 2Gi --gpu 0")
    workstation.running(BOB, "-m 8Gi --gpu 0")
    resize = f"subprocess.getstatusoutput('{workstation.program} resize -m %s')"
    assert "14Gi more on GPU 0, which has 13.4Gi left" in (evaluate(kernel, resize % "16Gi") or "")
    assert (evaluate(kernel, resize % "15Gi") or "").startswith("(0,")
    assert evaluate(kernel, "bool(cuda.alloc(14 * GIB))") == "True"


def test_growth_can_wait_for_room(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0 --name a")
    other = workstation.running(BOB, "-m 12Gi --gpu 0")
    resize = workstation.spawn(ALICE, workstation.program, "resize", "a", "-m", "100%", "--wait")
    assert "the job is waiting" in (line(resize.stderr) or "")
    assert "has not finished" in workstation.tranche(ALICE, "resize", "a", "-m", "1Gi").stderr
    workstation.row(job, limitBytes=8 * GIB)
    other.kill()
    assert resize.wait(20) == 0
    workstation.row(job, limitBytes=24000 * MIB, bookedBytes=24000 * MIB)


def test_a_waiting_resize_ends_with_its_job(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0 --name a")
    workstation.running(BOB, "-m 12Gi --gpu 0")
    resize = workstation.spawn(ALICE, workstation.program, "resize", "a", "-m100%", "--wait", "1h")
    assert line(resize.stderr)
    job.kill()
    assert resize.wait(20) == 1 and line(resize.stderr) == "tranche: the job has ended"


def test_of_two_jobs_that_grow_at_once_one_gets_the_room(workstation: Workstation) -> None:
    for uid in (ALICE, BOB):
        workstation.running(uid, "-m 4Gi --gpu 0 --name a")
    command = [workstation.program, "resize", "a", "-m", "16Gi"]
    resizes = [workstation.spawn(uid, *command) for uid in (ALICE, BOB)]
    assert sorted(resize.wait(20) for resize in resizes) == [0, 1]
    assert workstation.booked_mib() == [20 << 10, 0]


def test_the_new_size_survives_a_cleaner_of_tmp(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0")
    assert workstation.tranche(ALICE, "resize", str(job.pid), "-m", "2Gi").returncode == 0
    (folder,) = workstation.tmp.iterdir()
    shutil.rmtree(folder)
    until((folder / "limit").exists, 10)
    assert f" {2 * GIB}\n" in (folder / "limit").read_text()


@pytest.mark.parametrize(
    "words, message",
    [
        ("-m 2Gi", "name the job"),
        ("nothing -m 2Gi", 'no job is named "nothing"'),
        ("1 -m 2Gi", "no job has process 1"),
        ("twin -m 2Gi", "more than one of your jobs"),
        ("bobs -m 2Gi", f"belongs to user {BOB}"),
        ("bare -m 2Gi", "without --memory"),
        ("queued -m 2Gi", "has not started yet"),
        ("one -m 25Gi", "write 24000Mi or less"),
        ("one -m 2", "write 2Gi for an amount"),
    ],
)
def test_a_mistake_changes_nothing(workstation: Workstation, words: str, message: str) -> None:
    for uid, name in [(ALICE, "one"), (ALICE, "twin"), (ALICE, "twin"), (BOB, "bobs")]:
        workstation.running(uid, f"-m 1Gi --gpu 0 --name {name}")
    workstation.running(ALICE, "--allocator native --name bare")
    workstation.queued(ALICE, "-m 100% --name queued")
    done = workstation.tranche(ALICE, "resize", *words.split())
    assert done.returncode != 0 and message in done.stderr
    assert workstation.booked_mib() == [4096, 0]


def test_it_refuses_when_the_booking_could_not_follow(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0")
    os.kill(watcher := watcher_in(workstation.tmp), signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{watcher}/fd/0"), 10)
    done = workstation.tranche(ALICE, "resize", str(job.pid), "-m", "9Gi")
    assert done.returncode == 1 and "stopped or killed" in done.stderr
    assert workstation.booked_mib() == [8192, 0]
