"""A pytest plug-in for numba-cuda's own tests."""

import pytest


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    """The tests ask for this, and their wheel leaves it out."""
    request.cls._dump_failed_filechecks = False
