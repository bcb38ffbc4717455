"""The allocator in a process that is short of something other than its share."""

import subprocess
import sys

import pytest

from support import LIBRARIES

SMALL_STACK = r"""
#include <pthread.h>
#include <tranche.h>
static void *work(void *block) {
    long failed = tranche_alloc(block, 1000, 0, NULL) || tranche_free(*(void **)block, NULL);
    return (void *)(failed || tranche_alloc(block, 3L << 30, 0, NULL) != TRANCHE_OUT_OF_MEMORY);
}
int cuInit(unsigned);
int main(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    void *block, *failed;
    pthread_attr_init(&attributes);
    if (cuInit(0) || pthread_attr_setstacksize(&attributes, 32 << 10)) return 2;
    pthread_create(&thread, &attributes, work, &block);
    pthread_join(thread, &failed);
    return failed != 0;
}
"""

# It refuses the allocator's own requests on demand, and nobody else's.
NO_HOST_MEMORY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <tranche.h>
void *__libc_malloc(size_t);
static int is_out;
static void *library;
void *malloc(size_t size) {
    Dl_info caller;
    if (is_out && dladdr(__builtin_return_address(0), &caller) && caller.dli_fbase == library) return 0;
    return __libc_malloc(size);
}
static void *blocks[20000];
int main(void) {
    Dl_info found;
    int count = 0, status;
    dladdr(dlsym(RTLD_NEXT, "tranche_alloc"), &found);
    library = found.dli_fbase;
    for (int round = 0; round < 12; round++) {
        for (int more = 1 << round; more--; count++)
            if (tranche_alloc(blocks + count, 600 + count, 0, NULL)) return 1;
        is_out = 1;
        while (!(status = tranche_alloc(blocks + count, 600 + count, 0, NULL))) count++;
        if (status != TRANCHE_OUT_OF_MEMORY || !strstr(tranche_last_error(), "host memory")) return 2;
        is_out = 0;
    }
    is_out = 1;
    while (count--)
        if (tranche_free(blocks[count], NULL)) return 3;
    return 0;
}
"""


def python(machine, source, *before, share="2Gi"):
    program = [sys.executable, "-c", f"from workloads.pooled import *\n{source}"]
    done = machine.run("--memory", share, "--", *before, *program)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("source", [SMALL_STACK, NO_HOST_MEMORY], ids=["stack", "heap"])
def test_a_want_of_host_memory_does_not_end_the_program(machine, tmp_path, source):
    options = [f"-I{LIBRARIES}/include", f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-ltranche"]
    options += [f"-L{machine.env['LD_LIBRARY_PATH']}", "-l:libcuda.so.1", "-pthread"]
    command = ["cc", "-xc", "-", "-o", tmp_path / "program", *options]
    subprocess.run(command, input=source, text=True, check=True)
    done = machine.run("--memory=2Gi", tmp_path / "program")
    assert done.returncode == 0, done.stderr


def test_streams_that_are_gone_keep_no_host_memory(machine):
    source = """
import re
def resident():
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
pool, gpu = Pool(), Gpu()
pool.free(pool.alloc(2 * MIB))
before, streams = resident(), [gpu.stream() for _ in range(1000)]
for stream in streams:
    pool.free(pool.alloc(2 * MIB, stream), stream)
for stream in streams:
    gpu.destroy(stream)
print((resident() - before) // MIB)
"""
    assert int(python(machine, source).stdout) < 4


def test_under_a_limit_on_addresses_it_reserves_none(machine):
    source = """
import mmap, sys, tranche, types
from support.limit import change_limit
pool, gpu = Pool(), Gpu()
assert pool.alloc(MIB) and backend_of(pool) == "plain"
mmap.mmap(-1, 40 * GIB, flags=mmap.MAP_PRIVATE | 0x4000, prot=0)
change_limit(2 * GIB, 20 * GIB)
until(lambda: pool.figure("limit") == 20 * GIB, 30)
assert pool.alloc(10 * GIB)
sys.modules["cupy"] = types.ModuleType("cupy")
tranche.install("cupy")
"""
    said = python(machine, source, "prlimit", f"--as={64 << 30}").stderr
    assert "uses the backend plain, not virtual: `ulimit -v`" in said
    assert "cupy keeps its own allocator: `ulimit -v`" in said


LOSES_ITS_DESCRIPTOR = """
import time
pool.free(pool.alloc(1200 * MIB))
for number in map(int, os.listdir("/proc/self/fd")):
    if os.path.realpath(f"/proc/self/fd/{number}").endswith("/ledger"):
        os.close(number)
# The allocator's thread looks at its descriptor twice a second.
time.sleep(1.2)
"""
HAS_NONE_AT_FIRST = """
import resource
gpu.free(gpu.alloc(MIB)), gpu.make("cuDeviceGetDefaultMemPool", 0), pool.figure("limit")
before = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
pool.alloc(MIB)
resource.setrlimit(resource.RLIMIT_NOFILE, before)
pool.free(pool.alloc(1200 * MIB))
"""


@pytest.mark.parametrize("steps", [LOSES_ITS_DESCRIPTOR, HAS_NONE_AT_FIRST], ids=["lost", "none"])
def test_idle_memory_is_given_up_after_trouble_with_descriptors(machine, steps):
    other = "from support.pool import *; assert Gpu().alloc(1200 << 20)"
    source = f"""
pool, gpu = Pool(), Gpu()
{steps}
until(lambda: subprocess.run([sys.executable, "-c", {other!r}]).returncode == 0, 20)
"""
    assert "cannot give" not in python(machine, source).stderr


def test_a_card_that_a_neighbour_has_filled_is_named_as_the_cause(machine_with):
    machine = machine_with("4096")
    hold = "from support.pool import *; assert Gpu().alloc(3 << 30); print(flush=True); input()"
    ask = "pool = Pool(); input(); assert not pool.alloc(1500 * MIB); print(pool.error())"
    command = [sys.executable, "-c", f"from workloads.pooled import *\nprint(flush=True)\n{ask}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with machine.start("--memory=2Gi", "--", *command) as limited:
        limited.stdout.readline()
        with subprocess.Popen([sys.executable, "-c", hold], env=machine.env, **pipes) as neighbour:
            neighbour.stdout.readline()
            said, _ = limited.communicate("\n")
            print(file=neighbour.stdin)
    assert "the card itself has too little free" in said and "Another" not in said
