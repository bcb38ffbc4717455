"""`tranche run --wait`."""

import os
import random
import select
import signal
import time
from dataclasses import dataclass

import pytest

from harness.workstation import ALICE, BOB, CAROL, IDLE, USERS, Job, Workstation, line
from support import until


def next_to_start(jobs: list[Job]) -> Job:
    (ready,) = select.select([job.stdout for job in jobs], [], [], 20)[0]
    return next(job for job in jobs if job.stdout is ready)


def test_it_says_what_it_waits_for_and_starts_when_that_is_free(workstation: Workstation) -> None:
    workstation.running(CAROL, "-m 8Gi --gpu 0", workstation.hold, "1Gi")
    outside = workstation.spawn(ALICE, workstation.hold, "10Gi")
    assert line(outside.stdout)
    until(lambda: "8Gi booked by nobody; 10.1Gi held outside Tranche" in why_not(workstation), 10)
    job = workstation.queued(BOB, "-m 6Gi --gpu 0", workstation.hold, "5Gi")
    assert line(job.stdout, 0.5) is None
    outside.kill()
    assert line(job.stdout) == "held 5120 of 6144"


def why_not(workstation: Workstation) -> str:
    done = workstation.tranche(BOB, "run", "-m", "6Gi", "-g", "0", "--wait=0", "echo", "ran")
    assert (done.returncode, done.stdout) == (124, "")
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--wait=2s", "--wait 2"])
def test_it_gives_up_after_its_time(workstation: Workstation, flag: str) -> None:
    workstation.running(ALICE, "-m 100%")
    began = time.monotonic()
    done = workstation.tranche(BOB, "run", *flag.split(), "-m", "1Gi", "echo", "ran")
    assert 2 <= time.monotonic() - began < 5
    assert (done.returncode, done.stdout) == (124, "") and "within 2s" in done.stderr
    assert len(os.listdir(workstation.bookings)) == 1


@pytest.mark.parametrize("flags", [[], ["--wait"], ["--wait", "5m"]])
def test_the_commands_own_flag_stays_its_own(workstation: Workstation, flags: list[str]) -> None:
    done = workstation.tranche(ALICE, "run", "-m", "1Gi", *flags, "echo", "--wait", "5")
    assert (done.stdout, done.stderr) == ("--wait 5\n", "")


@pytest.mark.parametrize("program", ["pyhton", "./trian.sh"])
def test_a_misspelt_command_does_not_wait(workstation: Workstation, program: str) -> None:
    workstation.running(ALICE, "-m 100%")
    done = workstation.tranche(BOB, "run", "-m", "1Gi", "--wait", program)
    assert done.returncode == 127 and "no such program" in done.stderr


def test_ctrl_c_leaves_the_queue(workstation: Workstation) -> None:
    workstation.running(ALICE, "-m 100%")
    job = workstation.queued(BOB, "-m 1Gi")
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(5) == -signal.SIGINT and workstation.top()["waiting"] == []
    workstation.top(BOB)
    assert len(os.listdir(workstation.bookings)) == len(os.listdir(workstation.tmp)) == 1


def test_a_stopped_job_keeps_its_place_and_holds_up_nobody(workstation: Workstation) -> None:
    first = workstation.running(ALICE, "-m 100%")
    stopped, second, third = (workstation.queued(uid, "-m 100%") for uid in (BOB, CAROL, ALICE))
    stopped.send_signal(signal.SIGSTOP)
    first.kill()
    assert next_to_start([second, third]) is second
    assert "it is stopped" in workstation.top()["waiting"][0]["why"]
    stopped.send_signal(signal.SIGCONT)
    until(lambda: "it needs" in workstation.top()["waiting"][0]["why"], 10)
    second.kill()
    assert next_to_start([stopped, third]) is stopped


def test_a_job_that_is_stopped_as_it_books_blocks_nobody_and_checks_again(
    workstation: Workstation,
) -> None:
    # Beside a job that holds memory, booking takes long enough to be caught at it.
    workstation.running(ALICE, "-m 4Gi --gpu 0", workstation.hold, "1Gi")
    time.sleep(0.3)
    job = workstation.start(BOB, "-m 12Gi --gpu 0 --wait")
    files = workstation.bookings.glob
    until(lambda: any(b"claiming" in file.read_bytes() for file in files("tranche-*")), 10, 0.002)
    job.send_signal(signal.SIGSTOP)
    workstation.running(CAROL, "-m 4Gi --gpu 0 --wait")
    without_waiting = workstation.running(CAROL, "-m 8Gi --gpu 0")
    job.send_signal(signal.SIGCONT)
    assert "the job is waiting" in (line(job.stderr) or "")
    without_waiting.kill()
    assert line(job.stdout) == "0"


def test_users_take_turns(workstation: Workstation) -> None:
    running = workstation.running(ALICE, "-m 100%")
    users = [ALICE, ALICE, ALICE, ALICE, BOB, BOB, CAROL]
    jobs = [workstation.queued(uid, "-m 60% --gpu 0") for uid in users]
    waiting, order = list(jobs), []
    while waiting:
        running.kill()
        running = next_to_start(waiting)
        waiting.remove(running)
        order.append(jobs.index(running))
    assert order == [0, 4, 6, 1, 5, 2, 3]


def test_a_job_that_cannot_fit_for_now_holds_up_nobody(workstation: Workstation) -> None:
    workstation.running(ALICE, "-m 50% --gpu 0")
    workstation.queued(BOB, "-m 90% --gpu 0")
    for uid in (BOB, CAROL):
        workstation.running(uid, "-m 25% --gpu 0 --wait")


@pytest.mark.slow
def test_a_large_job_is_not_starved(workstation: Workstation) -> None:
    """A small job ends only after the next has joined the queue, so the card is never empty by chance."""
    small = [workstation.running(ALICE, "-m 30% --gpu 0") for _ in range(2)]
    large = workstation.queued(BOB, "-m 90% --gpu 0")
    began, overtakers = time.monotonic(), 0
    while line(large.stdout, 0.5) is None:
        assert time.monotonic() - began < 25
        small.append(workstation.start(ALICE, "-m 30% --gpu 0 --wait"))
        overtakers += line(small[-1].stdout, 1) == "0"
        small.pop(0).kill()
    assert overtakers > 2


def test_of_jobs_that_start_at_once_only_those_that_fit_run(workstation: Workstation) -> None:
    command = ["-m 15% --gpu auto --wait", workstation.hold, "3500Mi"]
    jobs = [workstation.start(USERS[number % 3], *command) for number in range(30)]
    for expected in (12, 12, 6):

        def started(count: int = expected) -> list[Job]:
            ready = select.select([job.stdout for job in jobs], [], [], 0)[0]
            return [job for job in jobs if job.stdout in ready] if len(ready) >= count else []

        until(started, 30)
        time.sleep(0.5)
        wave = started()
        assert [line(job.stdout) for job in wave] == ["held 3500 of 3600"] * expected
        for job in wave:
            jobs.remove(job)
            job.terminate()


def test_the_last_of_a_long_queue_starts_soon_after_the_rest_are_killed(
    workstation: Workstation,
) -> None:
    others = [workstation.running(ALICE, "-m 100%")]
    others += [workstation.queued(ALICE, "-m 100%") for _ in range(60)]
    last = workstation.queued(BOB, "-m 100%")
    for job in reversed(others):
        job.kill()
    assert line(last.stdout, 2.5) is not None


def test_jobs_inside_a_limit_queue_for_that_limit(workstation: Workstation) -> None:
    inner = f"{workstation.program} run -m 60% --wait {' '.join(IDLE[:2])} 'echo; cat <&3'"
    outer = workstation.running(
        ALICE, "-m 10Gi --gpu 0", "sh", "-c", f"exec 3<&0; {inner} & {inner}"
    )
    assert "it needs 6Gi on GPU 0, which has 4Gi left" in (line(outer.stderr) or "")
    assert workstation.booked_mib() == [10240, 0]
    assert outer.communicate()[0] == b"\n"


CAPACITY_MIB = 24000
# What the simulated context takes of a limit.
CONTEXT_MIB = 72


@dataclass
class Entry:
    process: Job
    mib: int
    allowed: set[int]
    needs_one: bool
    seconds: float
    # As the job itself has printed them.
    cards: set[int] | None = None
    ends_at: float | None = None


@pytest.mark.slow
def test_300_jobs_of_three_users_with_random_kills(workstation: Workstation) -> None:
    """The test keeps its own account of the cards, from what the jobs print and what it kills."""
    chance = random.Random(21)
    script = IDLE[2].replace("exec cat", f'exec {workstation.hold} "$0"Mi')
    live: dict[int, Entry] = {}
    for _ in range(300):
        mib = chance.choice([1024, 2000, 3600, 3600, 6000, 6000, 8000, 12000, 20000])
        gpu = chance.choice(["auto"] * 6 + ["0", "1", "0,1"])
        flags = f"-m {mib}Mi --gpu {gpu} --wait"
        job = workstation.start(
            chance.choice(USERS), flags, *IDLE[:2], script, f"{mib - CONTEXT_MIB}"
        )
        allowed = {0, 1} if gpu == "auto" else set(map(int, gpu.split(",")))
        live[job.pid] = Entry(job, mib, allowed, gpu == "auto", chance.uniform(0.1, 1))

    def left(card: int) -> int:
        return CAPACITY_MIB - sum(e.mib for e in live.values() if card in (e.cards or ()))

    def fits(entry: Entry) -> bool:
        return (any if entry.needs_one else all)(left(card) >= entry.mib for card in entry.allowed)

    finished, killed = [], {"waiting": 0, "running": 0}
    began = looked = time.monotonic()
    next_job, fits_since, longest_idle = None, began, 0.0
    while live:
        now = time.monotonic()
        assert now - began < 400, f"{len(live)} jobs are left"
        streams = {e.process.stdout.fileno(): e for e in live.values() if e.process.stdout}
        poll = select.poll()
        for descriptor in streams:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(30):
            entry = streams[descriptor]
            said = entry.process.stdout.readline().decode()
            assert said, entry.process.communicate()
            if entry.cards is None:
                entry.cards = set(map(int, said.split(",")))
                assert entry.cards <= entry.allowed and min(left(0), left(1)) >= 0
                assert len(entry.cards) == (1 if entry.needs_one else len(entry.allowed))
            else:
                assert said == f"held {entry.mib - CONTEXT_MIB} of {entry.mib}\n"
                entry.ends_at = now + entry.seconds
        for entry in [e for e in live.values() if e.ends_at and e.ends_at < now - 0.05]:
            finished.append(live.pop(entry.process.pid).process)
            entry.process.terminate()
        if now - looked < 0.3 or not live:
            continue

        looked = now
        if chance.random() < 0.3:
            running = [entry for entry in live.values() if entry.cards]
            victim = chance.choice(chance.choice([running, []]) or list(live.values()))
            killed["running" if victim.cards else "waiting"] += 1
            live.pop(victim.process.pid).process.kill()
        shown = workstation.top()
        assert all(card["bookedBytes"] <= card["limitBytes"] for card in shown["cards"])
        first = next((live[row["pid"]] for row in shown["waiting"] if row["pid"] in live), None)
        if first is not next_job or not first or not fits(first):
            next_job, fits_since = first, time.monotonic()
        longest_idle = max(longest_idle, time.monotonic() - fits_since)

    took = time.monotonic() - began
    print(f"{len(finished)} finished in {took:.0f} s, {killed} were killed")
    print(f"the next job fitted for at most {longest_idle:.1f} s before it started")
    assert [job.wait(10) for job in finished] == [0] * (300 - sum(killed.values()))
    assert min(killed.values()) >= 3 and longest_idle < 5
    until(lambda: workstation.booked_mib() == [0, 0], 10)
