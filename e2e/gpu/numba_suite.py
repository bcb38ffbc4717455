"""numba-cuda's own tests, with the shared allocator and without it."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from support import TRANCHE

SUITES = ["cudadrv", "cudapy", "doc_examples", "nrt"]


def start(allocator, folder):
    tests = Path(importlib.util.find_spec("numba_cuda").origin).with_name("numba") / "cuda/tests"
    options = ["-q", "-p", "no:cacheprovider", f"-n{os.cpu_count() // 2}", "--timeout=120"]
    suites = [f"numba.cuda.tests.{suite}" for suite in SUITES if (tests / suite).exists()]
    pytest = [sys.executable, "-m", "pytest", *options, f"--junitxml={allocator}.xml", "--pyargs"]
    command = [TRANCHE, "run", "--memory=40%", f"--allocator={allocator}", *pytest, *suites]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)


def outcomes(report):
    def outcome(case):
        found = [child for child in case if child.tag in ("failure", "error", "skipped")]
        return (found[0].tag, found[0].get("message", "")[:200]) if found else ("passed", "")

    cases = ElementTree.parse(report).iter("testcase")
    return {f"{case.get('classname')}.{case.get('name')}": outcome(case) for case in cases}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for process in [start(allocator, folder) for allocator in ("native", "shared")]:
            process.wait()
        native, shared = (outcomes(f"{folder}/{name}.xml") for name in ("native", "shared"))
    for name, results in (("without the pool", native), ("on the pool", shared)):
        print(f"  {name}: {dict(Counter(kind for kind, _ in results.values()))}")
    passed = [name for name, (kind, _) in native.items() if kind == "passed"]
    lost = {name: shared.get(name, ("missing", "")) for name in passed}
    lost = {name: outcome for name, outcome in lost.items() if outcome[0] != "passed"}
    for name, (kind, message) in lost.items():
        print(f"  {kind}: {name}: {message}")
    assert len(passed) > 1000 and all(kind == "skipped" for kind, _ in lost.values())
