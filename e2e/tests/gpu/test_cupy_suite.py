"""CuPy's own tests on the shared allocator. Those that do not pass are run without it too.

Its wheel has none. CUPY_TESTS names the files or folders to run, in a checkout of the same release.
"""

import os

import pytest

from harness.suites import lost_tests

# It sometimes hangs on CuPy's own allocator too.
HANGS = "test_reuse_between_thread_same_stream"


@pytest.mark.slow
def test_nothing_that_passes_without_the_allocator_fails_on_it(needs):
    needs("cupy", "xdist", "pytest_timeout", variables=["CUPY_TESTS"])
    paths = map(os.path.abspath, os.environ["CUPY_TESTS"].split())
    assert not lost_tests(["-m", "not slow and not multi_gpu", *paths], skipped=HANGS)
