"""The same programs with and without the shared allocator: results, errors and figures."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu import compared_programs
from support import TRANCHE


def run(name, allocator):
    _, variables = compared_programs.PROGRAMS[name]
    command = [TRANCHE, "run", "--memory=8Gi", f"--allocator={allocator}", "--", sys.executable]
    command = ["timeout", "150", *command, compared_programs.__file__, name]
    env = {**os.environ, **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def runs(request):
    """They are all started at once, because each takes far longer to start than to run."""
    chosen = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as threads:
        yield {
            name: [threads.submit(run, name, allocator) for allocator in ("native", "shared")]
            for name in (item.callspec.params["name"] for item in chosen)
        }


@pytest.mark.parametrize("name", compared_programs.PROGRAMS)
def test_a_program_sees_the_same(needs, runs, name):
    needs(*compared_programs.PROGRAMS[name][0])
    results = []
    for done in (each.result() for each in runs[name]):
        print(done.stderr[-2000:])
        assert done.returncode == 0
        results.append(json.loads(done.stdout.splitlines()[-1]))
    native, shared = results
    assert shared["shared"] and not native["shared"]
    assert shared["seen"] == native["seen"]
