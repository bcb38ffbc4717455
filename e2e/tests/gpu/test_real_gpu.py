import pytest


@pytest.mark.skip(reason="needs a real GPU with the frameworks: run `make gpu-test`")
def test_on_a_real_gpu():
    pytest.fail("these checks are in e2e/gpu")
