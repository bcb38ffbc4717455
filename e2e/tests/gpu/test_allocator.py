"""The allocator on a real card: the suite that the simulated one gets, fragments, and stress."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import LIBRARIES, ROOT, TRANCHE
from support.pool import BACKENDS
from workloads import pooled


def test_the_programs_of_the_simulated_card_pass():
    cases = [(name, "virtual") for name in pooled.OUR_POOL]
    cases += [(name, backend) for name in pooled.EVERY_BACKEND for backend in BACKENDS]
    cases = [(*case, "early") for case in cases] + [(*c, "late") for c in cases if "virtual" in c]

    def run(case):
        command = ["timeout", "60", TRANCHE, "run", "-m", "2Gi", "--", *pooled.command(*case)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode and f"{case}: {done.returncode} {done.stderr[-500:]}"

    with ThreadPoolExecutor(8) as threads:
        failures = list(filter(None, threads.map(run, cases)))
    print(f"{len(cases) - len(failures)} of {len(cases)} programs passed")
    assert not failures, "\n".join(failures)


def test_fragments_are_given_back_and_joined():
    subprocess.run([sys.executable, "-m", "gpu.fragments"], check=True, timeout=100)


def test_a_process_is_smaller_without_the_stack_reserve(needs):
    needs("torch")
    source = """
import os, tranche; from support.nvml import Card
tranche.install(); import torch
assert (torch.ones(64, 64, device="cuda") + 1).sum() == 8192
print(Card().processes()[os.getpid()] >> 20)"""
    command = [TRANCHE, "run", "-m", "4Gi", "--", sys.executable, "-c", source]
    kept, dropped = (
        int(subprocess.check_output(command, env={**os.environ, "TRANCHE_STACK_RESERVE": switch}))
        for switch in ("on", "off")
    )
    print(f"a PyTorch process takes {kept} MiB, and {dropped} MiB with no stack reserve")
    assert dropped < kept


@pytest.fixture(scope="module")
def stress(needs, tmp_path_factory):
    needs(programs=["nvcc"])
    program = tmp_path_factory.mktemp("stress") / "stress"
    linking = [f"-L{LIBRARIES}", "-ltranche", f"-Xlinker=-rpath={LIBRARIES}"]
    options = ["-O2", "-arch=native", f"-I{LIBRARIES}/include", "-o", program]
    subprocess.run(["nvcc", ROOT / "e2e/gpu/stress.cu", *options, *linking], check=True)
    return program


@pytest.mark.parametrize(("backend", "seconds"), [(None, 10), ("new-pool", 2), ("plain", 2)])
def test_kernels_on_many_streams_keep_their_memory(stress, backend, seconds):
    env = {**os.environ, "TRANCHE_BACKEND": backend} if backend else None
    subprocess.run([stress, str(seconds)], check=True, timeout=100, env=env)
