"""Unchanged frameworks on the shared allocator."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from support import LIBRARIES, TRANCHE


def test_each_program_runs_on_the_pool(needs, monkeypatch):
    needs("torch", "jax", "cupy", "numba", "rmm")
    monkeypatch.syspath_prepend(LIBRARIES / "python")
    from gpu import framework_programs as programs

    def run(case):
        name, allocator, cache = case
        options = ["--memory=8Gi", f"--allocator={allocator}"]
        command = ["timeout", "150", TRANCHE, "run", *options, sys.executable, programs.__file__]
        env = {**os.environ, "TRANCHE_TORCH_CACHE": cache}
        done = subprocess.run(
            [*command, name], env=env, capture_output=True, text=True, check=False
        )
        return done.returncode and f"{case}: {done.returncode} {done.stderr[-900:]}"

    cases = [(name, "shared", "off") for name in programs.PROGRAMS]
    cases += [(n, "shared", "on") for n in programs.PROGRAMS if "torch" in n or "turns" in n]
    cases += [("install_after_imports", "native", "off")]
    with ThreadPoolExecutor(7) as threads:
        failures = list(filter(None, threads.map(run, cases)))
    print(f"{len(cases) - len(failures)} of {len(cases)} programs passed")
    assert not failures, "\n".join(failures)
