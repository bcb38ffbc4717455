"""`tranche top` with no cluster."""

import json
import os
import re
import sys

from support import BUILT, GIB
from support.alone import alone, with_no_driver


def test_it_shows_each_tranche_run(machine):
    script = (
        f"{BUILT}/gpu-hold 9Gi; {BUILT}/gpu-hold 1Gi & exec -a '\x1b[31mred' {BUILT}/gpu-hold 2Gi"
    )
    with machine.start(
        "--memory", "8Gi", "--gpu", "0", "--", "bash", "-c", script, start_new_session=True
    ) as running:
        try:
            assert running.stdout.readline() and running.stdout.readline()
            (pool,) = json.loads(alone(machine.env, "top", "-o", "JSON").stdout)["pools"]
            assert (pool["limitBytes"], pool["refusals"]) == (8 * GIB, 1)
            assert 3 * GIB < pool["usedBytes"] <= pool["peakBytes"] < 3.5 * GIB
            table = alone(machine.env, "top").stdout
            assert "[31mred 2Gi" in table and "\x1b" not in table
        finally:
            os.killpg(running.pid, 15)


def test_a_refusal_is_counted_even_if_the_allocator_then_makes_room(machine):
    program = "from gpu import commands; commands.count_with_the_allocator()"
    # The program finds the build by these.
    build = {key: os.environ[key] for key in ("PROFILE", "CARGO_TARGET_DIR") if key in os.environ}
    done = machine.run("--memory=4Gi", "--", sys.executable, "-c", program, env=build)
    assert done.returncode == 0, done.stderr


def test_with_no_driver_it_says_so():
    assert re.search("no cluster is set up.*nvidia-smi", with_no_driver("top").stderr)


def test_a_flag_before_the_command_may_have_a_commands_name_as_its_value(machine):
    shown = alone(machine.env, "-n", "doctor", "--local", "top", "-o", "json").stdout
    assert len(json.loads(shown)["cards"]) == 2
