"""What the tests and the GPU scripts share. It needs only Python's standard library."""

import os
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRANCHE = ROOT / "dist/bin/tranche"
GUARD = ROOT / "dist/lib/libtranche_guard.so"
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
MIB = 1 << 20
GIB = 1 << 30


def until(find, seconds=60, pause=0.2):
    """Calls `find` until it gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"still {found!r} after {seconds} s"
        time.sleep(pause)
    return found
