"""A short run of `make chaos`."""

import pytest

from chaos.run import run


@pytest.mark.slow
def test_chaos_in_short(kubernetes):
    run(60, seed=1, at_once=12)
