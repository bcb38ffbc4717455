"""The shipped guard, in real processes, over the simulated driver."""

import inspect
import re
import subprocess
import sys

import pytest

from support import GUARD, OLD_GLIBC_CC, ROOT, TRANCHE
from workloads import guarded, guarded_sharing

PROGRAMS = [
    name
    for module in (guarded, guarded_sharing)
    for name, program in inspect.getmembers(module, inspect.isfunction)
    if inspect.getmodule(program) is module
    and name not in ("free_now", "in_child", "finish", "managed")
]
RECORDINGS = sorted((ROOT / "e2e/fakes/recordings").glob("*.xz"))


def python(machine, source, *flags, share="1Gi", **options):
    program = [
        sys.executable,
        "-c",
        f"from workloads.guarded import *\nfrom workloads.guarded_sharing import *\n{source}",
    ]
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
    source = "from workloads.guarded import *; assert not rm.Client().memory(MIB)"
    env = {**machine.env, "LD_PRELOAD": str(GUARD)}
    done = subprocess.run(
        [sys.executable, "-c", source], env=env, capture_output=True, text=True, check=True
    )
    assert "limit is missing or damaged" in done.stderr


def test_signals_and_threads_are_as_without_it(machine):
    command = ["grep", "-E", "^(Sig(Blk|Ign|Cgt)|Threads)", "/proc/self/status"]
    bare = subprocess.check_output(command, text=True)
    assert machine.run("--memory", "1Gi", "--", *command).stdout == bare != ""


LOOK_UP_EVERYTHING = """
import ctypes, subprocess
from ctypes import c_void_p

class Found(ctypes.Structure):
    _fields_ = [("file", ctypes.c_char_p), ("base", c_void_p), ("symbol", c_void_p * 2)]

libc = ctypes.CDLL("libc.so.6")
libc.dlsym.restype = c_void_p
names = subprocess.check_output(["nm", "-Dj", "--defined-only", "/lib/x86_64-linux-gnu/libc.so.6"])
for name in (name.split(b"@")[0] for name in names.split()):
    for scope in (0, -1, libc._handle):
        address, found = libc.dlsym(c_void_p(scope), name), Found()
        known = libc.dladdr(c_void_p(address), ctypes.byref(found))
        print(name.decode(), scope > 0 or scope, known and (found.file, address - found.base))
"""


def test_no_name_but_ioctl_resolves_differently(machine):
    before = subprocess.check_output([sys.executable, "-c", LOOK_UP_EVERYTHING], text=True)
    after = machine.run("--memory=1Gi", sys.executable, "-c", LOOK_UP_EVERYTHING).stdout
    assert {line.split()[0] for line in {*before.splitlines()} ^ {*after.splitlines()}} == {"ioctl"}


def test_managed_memory_can_be_exempt_but_not_from_within(machine):
    python(machine, "assert managed(Cuda(), 2 * GIB)", "--managed-memory=exempt")
    inner = ["--memory=1Gi", "--managed-memory=exempt", sys.executable, "-c"]
    source = "from workloads.guarded_sharing import *; assert not managed(Cuda(), 2 * GIB)"
    assert machine.run("--memory=1Gi", TRANCHE, "run", *inner, source).returncode == 0


def test_past_the_most_shared_blocks_sharing_is_refused(machine):
    source = """
c = rm.Client()
blocks = [c.memory(4096) for _ in range(16_385)]
assert [c.share(block) for block in blocks] == [True] * 16_384 + [False]
c.free(blocks[0])
assert c.share(blocks[-1])
c.free(c.client)
assert free_now() == 2 * GIB
"""
    assert "16384 blocks shared" in python(machine, source, share="2Gi").stderr


@pytest.mark.parametrize(
    "share, env, expected",
    [
        ("20Gi", {}, "0.90"),
        ("4Gi", {}, "None"),
        ("20Gi", {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, ".5"),
        ("20Gi", {"XLA_CLIENT_MEM_FRACTION": ".5"}, "None"),
    ],
)
def test_jax_gets_more_of_a_large_share_unless_the_user_has_chosen(machine, share, env, expected):
    # The choice is made after the limit is set, as an image's start-up script would make it.
    chosen = ["env", *(f"{name}={value}" for name, value in env.items())]
    source = "import os; print(os.getenv('XLA_PYTHON_CLIENT_MEM_FRACTION'))"
    assert (
        machine.run("--memory", share, *chosen, sys.executable, "-c", source).stdout.strip()
        == expected
    )


def test_recordings_from_a_real_card_give_its_figures(machine):
    assert len(RECORDINGS) >= 7
    for recording in RECORDINGS:
        for function in ("process_figures", "card_figures"):
            python(
                machine,
                f"from workloads import replay; replay.{function}('{recording}')",
                share="16Gi",
            )


def test_the_file_needs_no_library_and_cannot_panic():
    def tool(*args):
        return subprocess.run([*args, GUARD], capture_output=True, text=True, check=True).stdout

    def names(flag):
        return set(tool("nm", "-D", "--format=just-symbols", flag).split())

    assert names("--defined-only") == {"ioctl"}
    everywhere = """__errno_location dl_iterate_phdr environ program_invocation_short_name
        Py_Initialize bcmp memcmp memcpy memmove memset mmap munmap strlen"""
    assert names("--undefined-only") <= set(everywhere.split())
    assert not re.search("NEEDED|VERNEED|TEXTREL", tool("readelf", "--dynamic"))
    assert b"the guard panicked" not in GUARD.read_bytes()
    assert GUARD.read_bytes() in TRANCHE.read_bytes()


COMPILERS = {"musl": ["musl-gcc"], "glibc-2.17": OLD_GLIBC_CC}


@pytest.mark.parametrize("library", COMPILERS)
def test_it_works_under_other_c_libraries(tmp_path, library):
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
    subprocess.run(
        [*COMPILERS[library], "-xc", "-", "-o", program], input=source, text=True, check=True
    )
    assert subprocess.check_output([program], env={"LD_PRELOAD": GUARD}, text=True) == "1 1 51"
