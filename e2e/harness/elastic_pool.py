"""An elastic pool with no node around it. Whoever has one plays the agent, by writing its grant."""

import json
import os
import select
import shutil
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness.images import compile_c
from support import GUARD, ROOT, until

# The longest that any step may take, in seconds.
PATIENCE = 40
# The ledger's layout is written out here, so that a change to it fails the tests.
SLOTS, MEMBERS, ELASTIC_SIZE = 4096, 659_456, 991_232
PHASES = ("NoContext", "Awake", "Parking", "Parked", "Waking", "Restoring")
OBSTACLES = (
    *(None, "Busy", "Driver", "SharedMemory", "ManagedMemory"),
    *("OldDriver", "NoThread", "Unsupported"),
)


@dataclass
class Member:
    """What the ledger says of one process, on the first card."""

    phase: str
    obstacle: str | None
    answered: int
    refusal: str | None
    idle_ms: int
    driver_waiters: int
    needs: int
    parked: int
    held: int


class Program:
    """A process of `workloads/obedient.py`."""

    def __init__(self, env: dict[str, str]) -> None:
        command = [sys.executable, "-u", ROOT / "e2e/workloads/obedient.py"]
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen(command, env=env, bufsize=0, stderr=self.errors, **pipes)

    def begin(self, source: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(source).encode() + b"\n")

    def has_answered(self, seconds: float) -> bool:
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self, seconds: float = 0) -> Any:
        seconds = seconds or PATIENCE
        assert self.process.stdout and self.has_answered(seconds), f"it hangs: {self.said()}"
        line = self.process.stdout.readline()
        assert line, f"it has ended: {self.said()}"
        return json.loads(line)

    def run(self, source: str) -> Any:
        self.begin(source)
        return self.answer()

    def said(self) -> str:
        return os.pread(self.errors.fileno(), 1 << 16, 0).decode()

    def kill(self) -> None:
        with self.process:
            self.process.kill()
        self.errors.close()


class ElasticPool:
    def __init__(self, card: str, limit: int, env: dict[str, str]) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.env = env | {"LD_PRELOAD": str(shutil.copy(GUARD, self.folder))}
        self.programs: list[Program] = []
        self.state = {"number": 0, "order": "none", "wake": 0, "wait": 30_000, "reachable": limit}
        (self.folder / "limit").write_text(f"tranche-limit 1\nelastic\n{card} {limit}\nend\n")
        (self.folder / "ledger").write_bytes(b"tranche-ledger 1".ljust(ELASTIC_SIZE, b"\0"))
        self.grant(limit, shrink=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for program in self.programs:
            program.kill()
        shutil.rmtree(self.folder)

    def start(self, source: str, **env: str) -> Program:
        self.programs.append(program := Program(self.env | env))
        program.run(source)
        return program

    def grant(self, granted: int, **changes: Any) -> None:
        self.write(granted=granted, **changes)

    def write(self, **changes: Any) -> None:
        self.state |= changes
        text = "order {number} {order}\nwake {wake}\nshrink {shrink}\nwait {wait}\n"
        text += "card {granted} {reachable} 0 0\n"
        (self.folder / "new").write_text(f"tranche-grant 1\n{text.format(**self.state)}end\n")
        (self.folder / "new").rename(self.folder / "grant")

    def read(self, offset: int, words: int) -> tuple[int, ...]:
        with (self.folder / "ledger").open("rb", buffering=0) as ledger:
            return struct.unpack(f"{words}Q", os.pread(ledger.fileno(), 8 * words, offset))

    def member(self, slot: int = 0) -> Member:
        words = self.read(MEMBERS + 4096 + 320 * slot, 40)
        phase, obstacle, answered, refusal, idle_ms, waiters = words[:6]
        states = PHASES[phase], OBSTACLES[obstacle], answered, OBSTACLES[refusal]
        (held,) = self.read(SLOTS + 128 * slot, 1)
        return Member(*states, idle_ms, waiters, needs=words[8], parked=words[24], held=held)

    def reaches(self, phase: str, slot: int = 0) -> Member:
        return until(lambda: (it := self.member(slot)).phase == phase and it, PATIENCE, 0.005)

    def order(self, order: str = "park", slots: int = 1) -> list[str | None]:
        """Gives an order, and then why each process did not obey it."""
        for slot in range(slots):
            until(lambda slot=slot: self.member(slot).phase != "NoContext", 10, 0.005)
        number = self.state["number"] + 1
        self.write(number=number, order=order)
        until(lambda: all(self.member(n).answered == number for n in range(slots)), PATIENCE, 0.005)
        self.write(order="none")
        return [self.member(slot).refusal for slot in range(slots)]

    def park(self, slots: int = 1) -> None:
        refusals = self.order(slots=slots)
        assert refusals == [None] * slots, refusals
        for slot in range(slots):
            until(lambda slot=slot: self.member(slot).phase != "Parking", 10, 0.005)

    def let_wake(self, slot: int = 0) -> None:
        """Waits for a process to ask for leave to wake, and gives it."""
        self.reaches("Waking", slot)
        until(lambda: self.read(MEMBERS, 1)[0] > self.state["wake"], 10, 0.001)
        self.write(wake=self.read(MEMBERS, 1)[0])

    def wake(self, program: Program, source: str, slot: int = 0) -> Any:
        program.begin(source)
        self.let_wake(slot)
        return program.answer()


def calls_cuda_when_loaded(folder: Path) -> Path:
    """Builds such a library."""
    source = """
#include <dlfcn.h>
__attribute__((constructor)) static void at_load(void) {
    ((int (*)(void))dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxSynchronize"))();
}
"""
    library = folder / "eager.so"
    compile_c(source, library, "-shared", "-fPIC")
    return library
