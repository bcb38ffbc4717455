"""A machine without Kubernetes, on which several users run jobs."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
from pathlib import Path
from typing import IO, Any, Self

from support import BUILT, MIB, TRANCHE, until

# Only the last has a name, which is "nobody".
ALICE, BOB, CAROL = USERS = (61001, 61002, 65534)
ROOT_USER = 0
# It prints the numbers of its cards, and runs until its input ends.
IDLE = (
    "sh",
    "-c",
    'echo "$CUDA_VISIBLE_DEVICES" | sed -E "s/GPU-[^,]*([0-9])/\\1/g"; exec cat',
)

Job = subprocess.Popen[bytes]
Row = dict[str, Any]


def line(stream: IO[bytes] | None, seconds: float = 20) -> str | None:
    """The next line, unless none comes in time."""
    assert stream
    poll = select.poll()
    poll.register(stream, select.POLLIN)
    if not poll.poll(seconds * 1000):
        return None
    return stream.readline().decode().rstrip("\n")


def watcher_in(tmp: str | Path) -> int:
    """The background process of the only `tranche run` that has its folder there."""
    (folder,) = Path(tmp).iterdir()
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if descriptor.readlink() == folder:
                return int(descriptor.parts[2])
    raise AssertionError(f"no process has {folder} open")


class Workstation:
    def __init__(self, folder: str, env: dict[str, str]) -> None:
        self.env = env
        self.bookings = Path(env["TRANCHE_BOOKINGS_DIR"])
        self.tmp = Path(env["TMPDIR"])
        # The build may be where only root can reach it.
        self.program = shutil.copy(TRANCHE, folder)
        self.hold = shutil.copy(BUILT / "gpu-hold", folder)
        self.started: list[Job] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.started:
            with process, contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def spawn(self, uid: int, *command: str, **env: str) -> Job:
        """Starts a program as a user, in a process group of its own."""
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        user: dict[str, Any] = {"user": uid, "group": uid, "extra_groups": [], "umask": 0o077}
        # A background job's shell would have these ignored.
        defaults = ["env", "--default-signal=INT,QUIT,HUP"]
        process = subprocess.Popen(
            [*defaults, *command],
            env=self.env | env,
            cwd="/",
            bufsize=0,
            process_group=0,
            **pipes | user,
        )
        self.started.append(process)
        return process

    def start(self, uid: int, flags: str, *command: str, **env: str) -> Job:
        return self.spawn(uid, self.program, "run", *flags.split(), "--", *command or IDLE, **env)

    def running(self, uid: int, flags: str, *command: str, **env: str) -> Job:
        """Starts a job, and reads its first line."""
        job = self.start(uid, flags, *command, **env)
        assert line(job.stdout) is not None and job.poll() is None, line(job.stderr, 0)
        return job

    def queued(self, uid: int, flags: str, *command: str) -> Job:
        job = self.start(uid, f"--wait {flags}", *command)
        assert "the job is waiting" in (said := line(job.stderr) or ""), said
        return job

    def tranche(self, uid: int, *words: str, **env: str) -> subprocess.CompletedProcess[str]:
        process = self.spawn(uid, self.program, *words, **env)
        out, err = process.communicate(timeout=60)
        return subprocess.CompletedProcess(words, process.returncode, out.decode(), err.decode())

    def top(self, uid: int = CAROL) -> dict[str, list[Any]]:
        done = self.tranche(uid, "top", "--local", "-o", "json")
        assert done.returncode == 0, done.stderr
        return dict(json.loads(done.stdout))

    def booked_mib(self) -> list[int]:
        return [card["bookedBytes"] // MIB for card in self.top()["cards"]]

    def row(self, job: Job, **wanted: Any) -> Row:
        """Waits until `top` has a row for a job, with some values."""

        def find() -> Row | None:
            rows = (row for row in self.top()["pools"] if row["pid"] == job.pid)
            return next((row for row in rows if wanted.items() <= row.items()), None)

        return dict(until(find, 10, 0.05))
