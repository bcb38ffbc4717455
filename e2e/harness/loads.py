"""Driving `gpu/compute_load.py`, wherever it runs."""

import subprocess
import time
from collections.abc import Sequence
from os import PathLike

from support import ROOT

PROGRAM = ROOT / "e2e/gpu/compute_load.py"
KINDS = ["launches", "graphs"]
# The guard and the agent follow a change in who has work within this many seconds.
SETTLING = 1.3


class Load(subprocess.Popen[str]):
    def __init__(self, command: Sequence[str | PathLike[str]]) -> None:
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.is_ready = False

    def read(self) -> str:
        assert self.stdout
        return self.stdout.readline()


def measure(*work: tuple[Load, str], seconds: float = 2.1) -> list[float]:
    """Runs each load with its kind of work, all at once, and gives their figures."""
    for load, _ in work:
        load.is_ready = load.is_ready or load.read() == "ready\n"
    start = time.monotonic() + SETTLING
    for load, kind in work:
        print(kind, start, start + seconds, file=load.stdin, flush=True)
    return [float(load.read()) for load, _ in work]
