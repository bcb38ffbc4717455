"""`tranche why` with no cluster."""

from support.alone import alone


def test_it_says_that_it_needs_one():
    assert "no cluster is set up" in alone({}, "why", "p").stderr
