"""What `tranche run` books, which cards it picks, and what other users see of it."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from harness.workstation import ALICE, BOB, CAROL, IDLE, Workstation, line, watcher_in
from support import GIB, MIB, until


def test_a_job_books_from_its_start_and_a_later_one_is_warned(workstation: Workstation) -> None:
    workstation.running(CAROL, "-m 60% --gpu 0")
    fits = workstation.running(ALICE, "-m 40% --gpu 0")
    over = workstation.running(BOB, "-m 1Gi")
    assert workstation.booked_mib() == [25024, 1024]
    assert line(fits.stderr, 0) is None
    warning = line(over.stderr, 0) or ""
    assert "GPU 0 is overbooked" in warning and "23.4Gi booked by 61001, nobody" in warning
    assert line(over.stderr, 0) is None


def test_jobs_that_follow_each_other_draw_no_warning(workstation: Workstation) -> None:
    for uid in (ALICE, ALICE, BOB):
        assert workstation.tranche(uid, "run", "-m", "100%", "true").stderr == ""
    until(lambda: not os.listdir(workstation.bookings), 10)


def test_a_killed_jobs_booking_returns_even_if_nobody_waits_for_it(
    workstation: Workstation,
) -> None:
    killed = workstation.running(ALICE, "-m 100% --gpu 0")
    following = workstation.queued(BOB, "-m 100% --gpu 0")
    os.kill(killed.pid, signal.SIGKILL)
    assert line(following.stdout, 2) == "0"


def test_the_booking_lasts_as_long_as_what_the_command_left_running(
    workstation: Workstation,
) -> None:
    job = workstation.start(ALICE, "-m 100% --gpu 0", "sh", "-c", "exec 3<&0; cat <&3 &")
    assert job.wait(10) == 0
    following = workstation.queued(BOB, "-m 1Gi --gpu 0")
    assert line(following.stdout, 1) is None
    job.communicate()
    assert line(following.stdout) == "0"


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_a_booking_does_not_depend_on_its_watcher(workstation: Workstation, name: str) -> None:
    job = workstation.running(ALICE, "-m 100% --gpu 0")
    watcher = watcher_in(workstation.tmp)
    os.kill(watcher, signal.Signals[f"SIG{name}"])
    following = workstation.queued(BOB, "-m 1Gi --gpu 0")
    job.kill()
    assert line(following.stdout) == "0"
    if name == "STOP":
        os.kill(watcher, signal.SIGCONT)


def test_a_command_with_no_share_books_only_what_it_holds(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "--allocator native", workstation.hold, "1Gi")
    workstation.row(job, bookedBytes=1096 * MIB)
    assert workstation.booked_mib() == [1096, 0]


def test_auto_picks_the_emptiest_card_that_is_allowed(workstation: Workstation) -> None:
    def card(flags: str, **env: str) -> str | None:
        return line(workstation.start(ALICE, flags, **env).stdout)

    assert card("-m 10Gi --gpu auto") == "0"
    assert card("-m 2Gi --gpu AUTO") == "1"
    assert card("-m 2Gi --gpu auto", CUDA_VISIBLE_DEVICES="0") == "0"
    uuid = workstation.top()["cards"][0]["uuid"]
    assert card("-m 2Gi --gpu auto", CUDA_VISIBLE_DEVICES=f"{uuid[:12]},7,1") == "0"
    assert card("-m 1Gi", CUDA_VISIBLE_DEVICES="1") == "1"
    assert workstation.booked_mib() == [14336, 3072]
    refused = workstation.tranche(BOB, "run", "-m", "22Gi", "--gpu", "auto", "echo", "ran")
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "or 22Gi on GPU 1, which has 20.4Gi left" in refused.stderr


@pytest.mark.parametrize("cards", ["1,0", " 1, 0,", "1 0"])
def test_a_list_gives_each_card_in_its_order(workstation: Workstation, cards: str) -> None:
    job = workstation.spawn(ALICE, workstation.program, "run", "-m", "25%", "-g", cards, *IDLE)
    assert line(job.stdout) == "1,0"
    assert workstation.booked_mib() == [6000, 6000]


@pytest.mark.parametrize(
    "flags, visible, message",
    [
        ("-m 1Gi --gpu 0,0", None, "names GPU 0 twice"),
        ("-m 1Gi --gpu 0,auto", None, "cannot be in a list"),
        ("-m 1Gi --gpu 0,5", None, 'there is no GPU "5"'),
        ("-m 1Gi --gpu=", None, 'there is no GPU ""'),
        ("-m 1Gi --gpu auto", "", "allows no card"),
        ("-m 1Gi --wait", "-1", "allows no card"),
        ("-m 1Gi --gpu auto", "0", "set CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        ("-m 9Gi --wait", None, "more than the 8Gi of GPU 0, so it would never fit"),
        ("-m 90Gi --wait --gpu auto", None, "write 80Gi or less"),
        ("--allocator shared --gpu auto", None, "needs --memory"),
        ("--allocator shared --wait", None, "--memory <SHARE>"),
        ("-m 1Gi --wait=soon", None, "invalid value 'soon'"),
        ("-m 1Gi --name 12", None, "taken for a process ID"),
        ("-m 1Gi --name a\x1b[2J", None, "control characters"),
    ],
)
def test_mistakes_are_explained(
    machine_with: Callable[..., Any], flags: str, visible: str | None, message: str
) -> None:
    machine = machine_with("8192", "81920")
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    done = machine.run(*flags.split(), "echo", "ran", env=env)
    assert done.returncode in (2, 125) and done.stdout == "" and message in done.stderr
    assert os.listdir(machine.tmp) == os.listdir(machine.bookings) == []


def test_auto_passes_over_a_card_that_is_too_small(machine_with: Callable[..., Any]) -> None:
    done = machine_with("8192", "81920").run("-m", "9Gi", "--gpu", "auto", *IDLE)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_top_shows_every_users_jobs_and_the_queue(workstation: Workstation) -> None:
    argument = "--secret=" + "x" * 200 + "\x1b[2J"
    script = f"{workstation.hold} 9Gi; {workstation.hold} 1Gi & {workstation.hold} 2Gi"
    job = workstation.running(ALICE, "-m 8Gi --gpu 0 --name 训练", "sh", "-c", script, argument)
    waiting = workstation.queued(CAROL, "-m 20Gi --gpu 0", "echo", argument)
    row = workstation.row(job, usedBytes=3 * GIB + 2 * 70 * MIB, refusals=1)
    assert (row["uid"], row["jobName"]) == (ALICE, "训练")
    assert (row["limitBytes"], row["bookedBytes"]) == (8 * GIB, 8 * GIB)
    assert row["command"] == ["sh", "-c", script, argument]
    shown = workstation.top(BOB)
    (queued,) = shown["waiting"]
    assert len(shown["pools"]) == 1
    assert (queued["user"], queued["pid"]) == ("nobody", waiting.pid)
    assert queued["command"][-2:] == ["echo", argument] and "20Gi on GPU 0" in queued["why"]
    table = workstation.tranche(BOB, "top", "--local").stdout
    assert table.count("x" * 200) == 2 and "\x1b" not in table
    files = [file.read_bytes() for file in workstation.bookings.iterdir()]
    assert len(files) == 2 and not any(b"secret" in file or b"gpu-hold" in file for file in files)


@pytest.mark.parametrize(
    "hiding", ["-m sh -c", "-m --pid --fork sh -c"], ids=["hidepid", "container"]
)
def test_a_job_that_proc_hides_is_booked_and_has_no_command(
    workstation: Workstation, hiding: str
) -> None:
    workstation.running(ALICE, "-m 8Gi --gpu 0")
    script = f"""mount -t proc -o hidepid=2 proc /proc &&
        setpriv --reuid={BOB} --regid={BOB} --clear-groups {workstation.program} top --local -o json"""
    shown = subprocess.check_output(["unshare", *hiding.split(), script], env=workstation.env)
    (row,) = json.loads(shown)["pools"]
    assert (row["uid"], row["bookedBytes"], row["command"]) == (ALICE, 8 * GIB, None)


def test_a_command_with_no_record_is_still_shown(workstation: Workstation) -> None:
    """As is one that release 0.1.0 has started."""
    env = {"TRANCHE_BOOKINGS_DIR": "/nowhere"}
    job = workstation.running(CAROL, "-m 8Gi --gpu 0", workstation.hold, "2Gi", **env)
    assert workstation.row(job, limitBytes=8 * GIB)["name"] == f"{job.pid} gpu-hold 2Gi"
    done = workstation.tranche(BOB, "run", "-m", "100%", "--wait=0", "true")
    assert "2.1Gi held outside Tranche" in done.stderr


def test_bookings_are_in_dev_shm_unless_a_folder_is_chosen(workstation: Workstation) -> None:
    script = f"mount -t tmpfs none /dev/shm && {workstation.program} run -m 1Gi ls /dev/shm"
    env = workstation.env | {"TRANCHE_BOOKINGS_DIR": ""}
    listed = subprocess.check_output(["unshare", "-m", "sh", "-c", script], env=env)
    assert listed.startswith(b"tranche-job-")


def test_without_the_shared_folder_only_waiting_is_refused(workstation: Workstation) -> None:
    env = {"TRANCHE_BOOKINGS_DIR": "/nowhere"}
    plain = workstation.tranche(ALICE, "run", "-m", "1Gi", "echo", "ran", **env)
    assert plain.stdout == "ran\n" and "the share is not booked" in plain.stderr
    waiting = workstation.tranche(ALICE, "run", "-m", "1Gi", "--wait", "echo", "ran", **env)
    assert waiting.returncode == 125 and '"/nowhere"' in waiting.stderr
    assert "/nowhere" in workstation.tranche(ALICE, "top", "--local", **env).stdout


def test_damaged_and_foreign_files_are_skipped_and_named(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0")
    (real,) = workstation.bookings.iterdir()
    record = real.read_bytes()

    def planted(name: str) -> Path:
        return workstation.bookings / f"tranche-job-{name}"

    os.mkfifo(planted("fifo"))
    planted("folder").mkdir()
    planted("link").symlink_to(real)
    planted("empty\x1b[2J").touch()
    planted("huge").touch()
    os.truncate(planted("huge"), 1 << 40)
    planted("cut").write_bytes(record[:100])
    planted("changed").write_bytes(record.replace(b"8589934592", b"9999999999"))
    planted("later").write_bytes(record.replace(b"tranche-job 1", b"tranche-job 2"))
    planted("private").touch(0o600)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(planted("socket")))
    names = [file.name.split("\x1b")[0] for file in workstation.bookings.iterdir() if file != real]
    for file in set(workstation.bookings.iterdir()) - {real}:
        os.lchown(file, BOB, BOB)

    done = workstation.tranche(CAROL, "run", "-m", "15808Mi", "-g", "0", "--wait=5", "echo", "ran")
    table = workstation.tranche(CAROL, "top", "--local").stdout
    assert done.stdout == "ran\n"
    for said in (done.stderr, table):
        assert all(name in said for name in names) and "\x1b" not in said
        assert f"of user {BOB}: it is from a later release" in said
    assert job.poll() is None and workstation.booked_mib() == [8192, 0]


def test_another_user_can_change_nothing_of_a_job(workstation: Workstation) -> None:
    job = workstation.running(ALICE, "-m 8Gi --gpu 0")
    (file,), (folder,) = workstation.bookings.iterdir(), workstation.tmp.iterdir()
    for change in (f"rm -f {file}", f"truncate -s0 {file}", f"touch {folder}/resize.lock"):
        assert workstation.spawn(BOB, *change.split()).wait(10) != 0
    # A copy is Bob's, and no process of his stands behind it.
    copy = f"cp {file} {file}0 && chmod 644 {file}0 && exec flock {file} sh -c 'echo; cat'"
    assert line(workstation.spawn(BOB, "sh", "-c", copy).stdout) == ""
    assert workstation.booked_mib() == [8192, 0]
    assert workstation.tranche(BOB, "resize", str(job.pid), "-m", "1Gi").returncode == 1
    assert workstation.tranche(ALICE, "resize", str(job.pid), "-m", "9Gi").returncode == 0


def test_a_flood_of_files_harms_only_its_user(workstation: Workstation) -> None:
    workstation.running(ALICE, "-m 8Gi --gpu 0")
    flood = f"cd {workstation.bookings} && seq -f tranche-job-%g 5000 | xargs touch"
    assert workstation.spawn(BOB, "sh", "-c", flood).wait(60) == 0
    done = workstation.tranche(CAROL, "run", "-m", "1Gi", "--gpu", "auto", *IDLE)
    assert done.stdout == "1\n" and "skipped 3000 files" in done.stderr
    assert len(done.stderr.splitlines()) < 15


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("x")])
def test_a_record_that_is_deleted_or_damaged_comes_back(
    workstation: Workstation, damage: Callable[[Path], object]
) -> None:
    running = workstation.running(ALICE, "-m 100% --gpu 0")
    (file,) = workstation.bookings.iterdir()
    damage(file)
    workstation.row(running)
    waiting = workstation.queued(BOB, "-m 1Gi --gpu 0")
    (file,) = (file for file in workstation.bookings.iterdir() if file.stat().st_uid == BOB)
    damage(file)
    time.sleep(1)
    assert [row["pid"] for row in workstation.top()["waiting"]] == [waiting.pid]
    running.kill()
    assert line(waiting.stdout) == "0"
