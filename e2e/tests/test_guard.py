"""The shipped guard, in real processes, over the simulated driver."""

import inspect
import re
import subprocess
import sys

import guarded
import pytest

from support import GUARD, TRANCHE

PROGRAMS = [
    name
    for name, program in inspect.getmembers(guarded, inspect.isfunction)
    if program.__module__ == "guarded" and name not in ("free_now", "in_child", "finish")
]


def python(machine, source, *flags, share="1Gi", **options):
    program = [sys.executable, "-c", f"from guarded import *\n{source}"]
    done = machine.run("--memory", share, *flags, "--", *program, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("program", PROGRAMS)
def test_under_a_limit(machine, program):
    python(machine, f"{program}()")


@pytest.mark.parametrize("order", ["0", "1", "0,1", "1,0"])
def test_each_physical_card_has_its_own_budget(machine, order):
    source = f"""
cuda = Cuda(device=None)
for device, card in enumerate([{order}]):
    cuda.use(device)
    assert not cuda.alloc(6000 * MIB) and cuda.alloc((4096 + 2 * card) * MIB)
    assert Card(card).memory().used == (4096 + 2 * card + 72) * MIB
"""
    python(machine, source, share="5800Mi", env={"CUDA_VISIBLE_DEVICES": order})


def test_a_card_outside_the_share_gives_nothing(machine):
    source = "assert not rm.Client().memory(MIB) and Card(0).memory().total == 0"
    assert "has no share of GPU-" in python(machine, source, "--gpu", "1").stderr


def test_refusals_get_one_line_and_all_else_is_silent(machine):
    assert python(machine, "Cuda().alloc(MIB)").stderr == ""
    done = python(machine, "cuda = Cuda(); [cuda.alloc(2 * GIB) for _ in range(100)]")
    line = "tranche: refused 2048 MiB of GPU memory: 72 MiB of the 1024 MiB limit are in use\n"
    assert done.stderr == line


def test_a_guard_with_no_pool_fails_closed(machine):
    source = "from guarded import *; assert not rm.Client().memory(MIB)"
    env = {**machine.env, "LD_PRELOAD": str(GUARD)}
    done = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "limit is missing or damaged" in done.stderr


def test_signals_and_threads_are_as_without_it(machine):
    command = ["grep", "-E", "^(Sig(Blk|Ign|Cgt)|Threads)", "/proc/self/status"]
    bare = subprocess.run(command, capture_output=True, text=True).stdout
    assert machine.run("--memory", "1Gi", "--", *command).stdout == bare != ""


def test_the_file_needs_no_library_and_cannot_panic():
    def tool(*args):
        return subprocess.run([*args, GUARD], capture_output=True, text=True, check=True).stdout

    def names(flag):
        return set(tool("nm", "-D", "--format=just-symbols", flag).split())

    assert names("--defined-only") == {"ioctl"}
    everywhere = {
        "__errno_location",
        "bcmp",
        "getenv",
        "memcmp",
        "memcpy",
        "memmove",
        "memset",
        "strlen",
    }
    assert names("--undefined-only") <= everywhere
    assert not re.search("NEEDED|VERNEED|TEXTREL", tool("readelf", "--dynamic"))
    assert b"the guard panicked" not in GUARD.read_bytes()
    assert GUARD.read_bytes() in TRANCHE.read_bytes()


def test_it_works_under_musl(tmp_path):
    source = r"""
        #include <errno.h>
        #include <stdio.h>
        #include <sys/ioctl.h>
        int main(void) {
            unsigned long long size[16] = {[8] = 1 << 21};
            struct { unsigned names[4]; void *size; unsigned rest[6]; } call = {{1, 2, 3, 0x40}, size};
            int passed_on = ioctl(-1, FIONREAD, 0) == -1 && errno == EBADF;
            int refused = ioctl(-1, 0xC030462B, &call) == 0;
            printf("%d %d %x", passed_on, refused, call.rest[4]);
        }
    """
    program = tmp_path / "program"
    subprocess.run(["musl-gcc", "-xc", "-", "-o", program], input=source, text=True, check=True)
    done = subprocess.run([program], env={"LD_PRELOAD": GUARD}, capture_output=True, text=True)
    assert done.stdout == "1 1 51"
