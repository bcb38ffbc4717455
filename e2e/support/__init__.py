"""What the tests and the GPU scripts share. It needs only Python's standard library."""

import os
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# As in scripts/common.sh.
RELEASE = os.environ.get("PROFILE", "release") == "release"
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release" if RELEASE else "debug")
DIST = ROOT / "dist" if RELEASE else BUILT / "dist"
CHART = next(DIST.glob("tranche-*.tgz"), None)
TRANCHE = DIST / "bin/tranche"
LIBRARIES = DIST / "lib"
GUARD = LIBRARIES / "libtranche_guard.so"
OLD_GLIBC = ROOT / ".cache/glibc-2.17/x86_64-conda-linux-gnu/sysroot"
OLD_GLIBC_CC = [
    *("cc", f"--sysroot={OLD_GLIBC}", f"-B{OLD_GLIBC}/usr/lib64", f"-L{OLD_GLIBC}/usr/lib64"),
    f"-Wl,-rpath,{OLD_GLIBC}/lib64,--dynamic-linker,{OLD_GLIBC}/lib64/ld-linux-x86-64.so.2",
]
MIB = 1 << 20
GIB = 1 << 30


def until(find, seconds=60, pause=0.2):
    """Calls `find` until it gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"still {found!r} after {seconds} s"
        time.sleep(pause)
    return found


def processor_time(pid):
    """The seconds for which a process, and the children that it has waited for, have run."""
    fields = Path(f"/proc/{pid}/stat").read_text().split(")")[1].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
