"""What `make gpu-test CHECKS=...` runs. A check is a file of tests/gpu, a benchmark, or `record`."""

import os
import subprocess
import sys

from support import ROOT

TESTS = {path.stem.removeprefix("test_"): path for path in (ROOT / "e2e/tests/gpu").glob("test_*")}
PROGRAMS = {
    "benchmark": "benchmarks.guard",
    "serving": "benchmarks.serving",
    "speed": "benchmarks.speed",
    "waste": "benchmarks.waste",
    "record": "gpu.record",
}
USUAL = [*sorted(TESTS.keys() - {"numba_suite", "cupy_suite", "turns"}), "serving"]

checks, known = sys.argv[1:] or USUAL, sorted(TESTS | PROGRAMS)
if unknown := [name for name in checks if name not in known]:
    sys.exit(f"no such check: {' '.join(unknown)}. Choose from: {' '.join(known)}")
files = [TESTS[name] for name in checks if name in TESTS]
commands = {"the tests": ["pytest", "--verbose", "--capture=no", *files]} if files else {}
commands |= {name: [PROGRAMS[name]] for name in checks if name in PROGRAMS}
# With this, a test that lacks the card or a package fails, and is not skipped.
os.environ["GPU"] = "real"
failed = [
    name for name, words in commands.items() if subprocess.call([sys.executable, "-um", *words])
]
if failed:
    sys.exit(f"failed: {', '.join(failed)}")
