"""What the guard does that only NVIDIA's own libraries can show."""

import socket
import subprocess
import sys

import pytest

from support import TRANCHE


def command(*arguments):
    program = [sys.executable, "-m", "gpu.guard_programs", *arguments]
    return [TRANCHE, "run", "--memory=2Gi", "--gpu=0", *program]


@pytest.mark.parametrize(
    "program, packages",
    [
        ("managed_memory_in_cupy", ["cupy"]),
        ("managed_memory_in_the_runtime", ["torch"]),
        ("expandable_segments_after_a_raise", ["torch"]),
        ("a_dead_process_is_charged_while_the_driver_keeps_its_memory", []),
    ],
)
def test_under_a_limit(needs, program, packages):
    needs(*packages)
    subprocess.run(command(program), check=True, timeout=120)


def test_another_pods_memory_is_charged_to_its_importer_too():
    def start(program, end):
        with end:
            return subprocess.Popen(command(program, str(end.fileno())), pass_fds=[end.fileno()])

    pods = list(map(start, ["offer", "take"], socket.socketpair()))
    assert [pod.wait(120) for pod in pods] == [0, 0]
