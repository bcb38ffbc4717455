"""TensorFlow, TensorRT and cuDF each take turns with JAX, in a share too small for both."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import GIB, TRANCHE


@pytest.mark.parametrize("framework", ["tensorflow", "tensorrt", "cudf"])
def test_it_works_beside_jax_only_on_the_shared_allocator(needs, framework):
    needs(framework, "jax", "cupy")

    def run(allocator, company):
        command = ["timeout", "200", TRANCHE, "run", "--memory=8Gi", f"--allocator={allocator}"]
        command += [sys.executable, "-m", "gpu.turns_with_jax", framework, company]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor() as threads:
        alone, shared, crowded = threads.map(
            run, ["native", "shared", "native"], ["alone", "with-jax", "with-jax"]
        )
    for done in (alone, shared):
        assert done.returncode == 0, done.stderr[-4000:]
    expected, seen = (json.loads(done.stdout.splitlines()[-1]) for done in (alone, shared))
    print(f"{framework} held {[round(size / GIB, 2) for size in seen['held']]} GiB of the heap")
    assert seen["results"] == expected["results"] and min(seen["held"]) > 2.5 * GIB
    assert crowded.returncode and "memory" in crowded.stderr.lower(), crowded.stderr[-4000:]
