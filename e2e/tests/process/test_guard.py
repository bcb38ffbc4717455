"""The shipped guard, in real processes, over the simulated driver."""

import inspect
import os
import re
import socket
import subprocess
import sys

import pytest

from support import GUARD, OLD_GLIBC_CC, ROOT, TRANCHE
from workloads import guarded, guarded_managed, guarded_sharing

MODULES = (guarded, guarded_managed, guarded_sharing)
HELPERS = ("free_now", "descriptors")


def needs_no_argument(function):
    parameters = inspect.signature(function).parameters.values()
    return all(parameter.default is not parameter.empty for parameter in parameters)


PROGRAMS = [
    name
    for module in MODULES
    for name, program in inspect.getmembers(module, inspect.isfunction)
    if inspect.getmodule(program) is module and needs_no_argument(program) and name not in HELPERS
]
RECORDINGS = sorted((ROOT / "e2e/fakes/recordings").glob("*.xz"))


def command(source):
    imports = "".join(f"from {module.__name__} import *\n" for module in MODULES)
    return [sys.executable, "-c", imports + source]


def python(machine, source, *flags, share="1Gi", **options):
    done = machine.run("--memory", share, *flags, "--", *command(source), **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("program", PROGRAMS)
def test_under_a_limit(machine, program):
    python(machine, f"{program}()")


@pytest.mark.slow
def test_ten_thousand_kills_leak_nothing(machine):
    python(machine, "kills_leak_nothing(10_000)")


def test_another_pods_memory_is_charged_to_its_importers_too_and_once(machine):
    def start(program, end):
        with end:
            source = command(f"{program}({end.fileno()})")
            return machine.start("--memory=1Gi", *source, pass_fds=[end.fileno()])

    programs = ["offer_to_another_pod", "take_from_another_pod"]
    for pod in list(map(start, programs, socket.socketpair()))[::-1]:
        errors = pod.communicate(timeout=120)[1]
        assert pod.returncode == 0, errors


def test_a_tensor_that_would_crash_pytorch_after_growing_gets_advice(machine):
    said = python(machine, "after_a_raise_no_expandable_segment_is_filled_at_once()").stderr
    assert "no tensor over the 1024 MiB that the process started with; restart it" in said


@pytest.mark.parametrize("number, size", [(0x2B, 56), (0x4A, 192), (0x34, 32), (211, 24)])
def test_a_call_that_can_allocate_is_refused_if_its_size_is_unknown(machine, number, size):
    source = f"""
assert rm.libc.ioctl(rm.Client().fd, rm.request({number}, {size}), rm.block({size})) == -1
assert ctypes.get_errno() == errno.ENOMEM
"""
    assert f"the driver's call {number:#x} has a size that" in python(machine, source).stderr


def test_an_import_is_refused_if_its_size_is_unknown(machine):
    source = "c = rm.Client(); assert not c.control(c.client, 0x3D0C, rm.block(660))"
    assert "the driver's call 0x3d0c has a size that" in python(machine, source).stderr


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
    assert done.stderr == (
        "tranche: refused 2048 MiB of GPU memory: 72 MiB of the 1024 MiB limit are in use. "
        "The program may free cached memory and carry on. "
        "If it fails instead, raise the --memory of `tranche run`.\n"
    )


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


def test_no_name_but_the_guards_two_resolves_differently():
    program = [sys.executable, "-c", LOOK_UP_EVERYTHING]
    before = subprocess.check_output(program, text=True)
    after = subprocess.check_output(
        program, env={**os.environ, "LD_PRELOAD": str(GUARD)}, text=True
    )
    assert {line.split()[0] for line in {*before.splitlines()} ^ {*after.splitlines()}} == {
        "ioctl",
        "sched_get_priority_max",
    }


def test_managed_memory_can_be_exempt_but_not_from_within(machine):
    python(machine, "assert Cuda().alloc_managed(2 * GIB)", "--managed-memory=exempt")
    inner = [TRANCHE, "run", "--memory=1Gi", "--managed-memory=exempt"]
    program = command("assert not Cuda().alloc_managed(2 * GIB)")
    assert machine.run("--memory=1Gi", *inner, *program).returncode == 0


@pytest.mark.parametrize("flags, has_hmm", [([], 0), (["--managed-memory=exempt"], 1)])
def test_plain_host_memory_can_move_to_the_card_only_if_managed_memory_is_exempt(
    machine, flags, has_hmm
):
    source = """
Cuda().must("cuDeviceGetAttribute", byref(pageable_memory_access := ctypes.c_int()), 88, 0)
print(pageable_memory_access.value)
"""
    assert python(machine, source, *flags).stdout == f"{has_hmm}\n"


def test_a_library_that_looked_managed_memory_up_before_cuda_started_is_out_of_memory(
    machine, tmp_path
):
    source = r"""
        #include <dlfcn.h>
        #include <sys/mman.h>
        static int (*alloc)(void **, size_t, int), (*locked[2][512])() __attribute__((aligned(4096)));
        __attribute__((constructor)) static void start(void) {
            locked[0][0] = locked[1][0] = alloc =
                dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAllocManaged");
            mprotect(locked[0], 4096, PROT_READ), mprotect(locked[1], 4096, PROT_NONE);
        }
        int take(void) { void *block; return alloc(&block, 1ul << 31, 1); }
    """
    compiler = ["cc", "-std=gnu99", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "early.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    steps = "Cuda(); assert early.take() == OUT_OF_MEMORY"
    python(machine, f"early = ctypes.CDLL('{tmp_path}/early.so'); {steps}")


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

    assert names("--defined-only") == {"ioctl", "sched_get_priority_max"}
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
