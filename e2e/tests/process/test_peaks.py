"""The sampler on which the checks of a real card rest."""

import pytest

from support import until
from support.nvml import Peaks


def test_a_sampler_that_fails_midway_fails_the_check():
    samples = [3, 7, 5]
    with pytest.raises(IndexError), Peaks(lambda: {"card": samples.pop()}) as peaks:
        until(peaks.watching.done)
    assert peaks == {"card": 7}
