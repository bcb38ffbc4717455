"""Records a few steps of some routes with no guard, for `test_guard.py` to replay.

Lines that start with `nvml` give the process's figure and the card's, in bytes.
"""

import contextlib
import itertools
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu.routes import ROUTES
from support import ROOT
from support.nvml import Card

RECORDED = ["small_blocks", "mipmaps", "graph_nodes", "stack", "contexts", "vulkan", "opengl"]


def take(name):
    with contextlib.ExitStack() as undo:
        for _ in itertools.islice(ROUTES[name](undo), 4):
            print(flush=True)
            input()
    print(flush=True)
    input()


def main():
    card, here = Card(), Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        recorder = f"{folder}/record.so"
        subprocess.run(["cc", "-shared", "-fPIC", here / "record.c", "-o", recorder], check=True)
        for name in RECORDED:
            log = Path(folder, name)
            env = {**os.environ, "LD_PRELOAD": recorder, "RECORDING": str(log)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            with subprocess.Popen(
                [sys.executable, "-m", "gpu.record", name], env=env, **pipes
            ) as child:
                while child.stdout.readline():
                    with log.open("a") as file:
                        print(
                            "nvml",
                            card.processes().get(child.pid, 0),
                            card.memory().used,
                            file=file,
                        )
                    child.stdin.write(b"\n")
            assert child.returncode == 0
            (ROOT / f"e2e/fakes/recordings/{name}.xz").write_bytes(lzma.compress(log.read_bytes()))


if __name__ == "__main__":
    take(sys.argv[1]) if sys.argv[1:] else main()
