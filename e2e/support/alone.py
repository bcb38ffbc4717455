"""The `tranche` command on a machine that knows of no cluster."""

import subprocess
import sys

import pytest

from support import TRANCHE


def alone(env, *arguments):
    env = {**env, "HOME": "/nowhere"}
    return subprocess.run(
        [TRANCHE, *arguments], env=env, capture_output=True, text=True, check=False
    )


def with_no_driver(*arguments):
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"]
    if subprocess.run(load, env={}, capture_output=True, check=False).returncode == 0:
        pytest.skip("this machine has a driver")
    return alone({}, *arguments)
