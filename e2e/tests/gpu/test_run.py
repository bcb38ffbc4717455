"""What real programs see under `tranche run`."""

import subprocess
import sys

import pytest

from support import GIB, TRANCHE

JAX = """
import os
{choice}
import jax
(device,) = jax.devices()
print(device.platform, device.memory_stats()["bytes_limit"])
"""


def output(share, *command):
    limited = [TRANCHE, "run", f"--memory={share}", "--gpu=0", "--", *command]
    return subprocess.check_output(limited, text=True).strip()


@pytest.mark.parametrize(
    ("choice", "fraction"),
    [
        ("", 0.9),
        ('os.environ["XLA_CLIENT_MEM_FRACTION"] = ".3"', 0.3),
        ('os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", ".05")', 0.05),
    ],
    ids=["default", "assigned", "setdefault"],
)
def test_jax_stays_on_the_card_and_takes_the_fraction_that_its_program_chose(
    needs, choice, fraction
):
    needs("jax")
    platform, taken = output("20Gi", sys.executable, "-c", JAX.format(choice=choice)).split()
    print(f"{int(taken) / (20 * GIB):.3f} of the share")
    assert platform == "gpu" and int(taken) / (20 * GIB) == pytest.approx(fraction, abs=0.01)


def test_a_child_that_loses_ld_preload_stays_limited(needs):
    needs(programs=["nvidia-smi"])
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader"]
    assert output("2Gi", "env", "-u", "LD_PRELOAD", *query) == "2048 MiB"
