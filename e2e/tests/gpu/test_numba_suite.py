"""numba-cuda's own tests on the shared allocator. Those that do not pass are run without it too."""

import pytest

from harness.suites import lost_tests

SUITES = [f"numba.cuda.tests.{name}" for name in ("cudadrv", "cudapy", "doc_examples", "nrt")]
OPTIONS = ["-oconsider_namespace_packages=true", "--import-mode=importlib", "-pgpu.numba_plugin"]


@pytest.mark.slow
def test_nothing_that_passes_without_the_allocator_fails_on_it(needs):
    needs("numba_cuda", "xdist", "pytest_timeout", "filecheck", "cffi")
    # Some tests read their settings again from the variables.
    manager = {"NUMBA_CUDA_MEMORY_MANAGER": "tranche._adapters.numba"}
    lost = lost_tests([*OPTIONS, "--pyargs", *SUITES], manager)
    assert all(kind == "skipped" for kind, _ in lost.values())
