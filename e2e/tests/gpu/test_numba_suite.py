"""numba-cuda's own tests on the shared allocator. Those that do not pass are run without it too."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from xml.etree import ElementTree

import pytest

from support import TRANCHE

SUITES = [f"numba.cuda.tests.{name}" for name in ("cudadrv", "cudapy", "doc_examples", "nrt")]
OPTIONS = "-q -pno:cacheprovider -oconsider_namespace_packages=true --import-mode=importlib"


def outcome(case):
    found = [child for child in case if child.tag in ("failure", "error", "skipped")]
    return (found[0].tag, found[0].get("message", "")[:200]) if found else ("passed", "")


def run(allocator, manager, *selection):
    with tempfile.TemporaryDirectory() as folder:
        options = [*OPTIONS.split(), f"-n{os.cpu_count()}", "--dist=worksteal", "--timeout=60"]
        options += ["-p", "gpu.numba_plugin", "-pno:benchmark", "--junitxml=report", *selection]
        program = [sys.executable, "-m", "pytest", *options]
        command = [TRANCHE, "run", f"--allocator={allocator}", *program, "--pyargs", *SUITES]
        # Some tests read their settings again from the variables.
        env = {**os.environ, "NUMBA_CUDA_MEMORY_MANAGER": manager}
        subprocess.run(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, check=False)
        cases = ElementTree.parse(f"{folder}/report").iter("testcase")
    return {
        (case.get("classname").split(".")[-1], case.get("name")): outcome(case) for case in cases
    }


@pytest.mark.slow
def test_nothing_that_passes_without_the_pool_fails_on_it(needs):
    needs("numba_cuda", "xdist", "pytest_timeout", "filecheck", "cffi")
    shared = run("shared", "tranche._adapters.numba")
    print(f"  on the pool: {dict(Counter(kind for kind, _ in shared.values()))}")
    others = {test: result for test, result in shared.items() if result[0] != "passed"}
    names = {f"({group} and {name.split('[')[0]})" for group, name in others if group}
    native = run("native", "default", "-k", " or ".join(names))
    lost = {test: result for test, result in others.items() if native.get(test) == ("passed", "")}
    print(f"  of the {len(others)} that did not pass, {len(lost)} pass without the pool:")
    for (group, name), (kind, message) in lost.items():
        print(f"    {group}.{name}: {kind}: {message}")
    assert len(shared) - len(others) > 1000 and set(others) <= set(native)
    assert all(kind == "skipped" for kind, _ in lost.values())
