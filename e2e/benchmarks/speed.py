"""The allocator's speed beside RMM's resources, whose wheels supply their headers and library."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from support import LIBRARIES

PEERS = ["pool", "arena", "binning", "async"]


def build(folder):
    rmm, logger = (
        Path(importlib.util.find_spec(name).origin).parent for name in ("librmm", "rapids_logger")
    )
    includes = [rmm / "include/rapids", rmm / "include", logger / "include", LIBRARIES / "include"]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", *(f"-I{path}" for path in includes)]
    for package, name in ((rmm, "rmm"), (logger, "rapids_logger")):
        flags += [f"-L{package}/lib64", f"-l{name}", f"-Xlinker=-rpath={package}/lib64"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["nvcc", source, *flags, "-o", f"{folder}/speed"], check=True)
    return f"{folder}/speed"


def main():
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        program = build(folder)
        for order in ("early", "late"):
            print(
                f"ns a call, loaded {order}:".ljust(48), *(f"{n:>8}" for n in ["tranche", *PEERS])
            )
            lines = subprocess.check_output(
                [program, LIBRARIES / "libtranche.so", order], text=True
            )
            for line in lines.splitlines():
                threads, live, largest, default, ours, *peers = map(float, line.split())
                where = "default stream" if default else f"{threads:.0f} streams"
                name = f"  {live:.0f} live, up to {largest:.0f} MiB, {where}"
                ratio, target = (
                    min(peers) / ours,
                    1 if threads > 1 or default else 5 if live > 1 else 4,
                )
                print(name.ljust(48), *(f"{t:8.1f}" for t in [ours, *peers]), f" ratio {ratio:.2f}")
                if order == "early" and ratio < target:
                    missed.append(name.strip())
    assert not missed, missed


if __name__ == "__main__":
    main()
