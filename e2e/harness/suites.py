"""Running another project's tests on the shared allocator, and those that do not pass without it."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from xml.etree import ElementTree

from support import TRANCHE

PASSED = ("passed", "")


def outcome(case):
    found = [child for child in case if child.tag in ("failure", "error", "skipped")]
    return (found[0].tag, found[0].get("message", "")[:200]) if found else PASSED


def run(allocator, arguments, variables):
    """Gives each test's outcome, by its class and its name."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-q", "-pno:cacheprovider", "-pno:benchmark", "--junitxml=report"]
        options += [f"-n{os.cpu_count()}", "--dist=worksteal", "--timeout=60"]
        command = [TRANCHE, "run", f"--allocator={allocator}", sys.executable, "-m", "pytest"]
        subprocess.run(
            [*command, *options, *arguments],
            cwd=folder,
            env={**os.environ, **variables},
            stdout=subprocess.DEVNULL,
            check=False,
        )
        cases = ElementTree.parse(f"{folder}/report").iter("testcase")
    return {
        (case.get("classname").split(".")[-1], case.get("name")): outcome(case) for case in cases
    }


def lost_tests(arguments, shared_variables=None, skipped=None):
    """Gives the outcome of each test that passes only without the shared allocator."""
    selection = ["-k", f"not {skipped}"] if skipped else []
    shared = run("shared", [*selection, *arguments], shared_variables or {})
    print(f"  on the shared allocator: {dict(Counter(kind for kind, _ in shared.values()))}")
    others = {test: result for test, result in shared.items() if result != PASSED}
    names = {f"({group} and {name.split('[')[0]})" for group, name in others if group}
    native = run("native", ["-k", " or ".join(names), *arguments], {})
    lost = {test: result for test, result in others.items() if native.get(test) == PASSED}
    print(f"  of the {len(others)} that did not pass, {len(lost)} pass without it:")
    for (group, name), (kind, message) in lost.items():
        print(f"    {group}.{name}: {kind}: {message}")
    assert len(shared) - len(others) > 1000 and set(others) <= set(native)
    return lost
