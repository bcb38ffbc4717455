"""`tranche doctor` with no cluster."""

from support import BUILT
from support.alone import alone, with_no_driver


def test_it_tries_a_limit_beside_what_runs(machine):
    with machine.start("--memory=8Gi", "--gpu=0", "--", f"{BUILT}/gpu-hold", "3Gi") as running:
        try:
            assert running.stdout.readline()
            done = alone(machine.env, "doctor")
            assert "with a limit of 1Gi was stopped at" in done.stdout and done.returncode == 0
        finally:
            running.terminate()


def test_with_no_driver_it_fails():
    done = with_no_driver("doctor")
    assert done.returncode == 1 and "FAIL  driver" in done.stdout
