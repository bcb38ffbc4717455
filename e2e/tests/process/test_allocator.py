"""The shipped allocator, in real processes, over the simulated driver."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import LIBRARIES, OLD_GLIBC_CC, ROOT, TRANCHE
from support.pool import BACKENDS
from workloads import pooled

LIBRARY = LIBRARIES / "libtranche.so"
CONDA = ROOT / ".cache/conda"
ORDERS = ["early", "late"]
NO_VIRTUAL_MEMORY, NO_POOLS = 102, 115
# As on a busy machine, a new thread begins a second late. Rust's threads first name themselves.
LATE_THREADS = """
#include <unistd.h>
int pthread_setname_np(unsigned long thread, const char *name) { return sleep(1); }
"""


def run(machine, *command, share="2Gi", **options):
    done = machine.run("--memory", share, "--", *command, **options)
    assert done.returncode == 0, done.stderr
    return done


def python(machine, source, **options):
    return run(
        machine, sys.executable, "-c", f"from workloads.pooled import *\n{source}", **options
    )


def matrix(programs, backends):
    """Every case. The quick ones are each program on our heap, and one on each other backend."""
    for (number, program), backend in itertools.product(enumerate(programs), backends):
        is_quick = backend == "virtual" or program == "a_busy_stream_keeps_what_it_has_freed"
        for order in ORDERS:
            marks = [] if is_quick and order == ORDERS[number % 2] else [pytest.mark.slow]
            yield pytest.param(program, backend, order, marks=marks)


@pytest.mark.parametrize(
    "program, backend, order",
    [*matrix(pooled.EVERY_BACKEND, BACKENDS), *matrix(pooled.OUR_POOL, ["virtual"])],
)
def test_a_program(machine, program, backend, order):
    run(machine, *pooled.command(program, backend, order))


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, marks=[] if "stream" in program else [pytest.mark.slow])
        for program in pooled.EVERY_BACKEND
    ],
)
def test_a_driver_that_cannot_fence_a_whole_context(machine, program):
    driver = Path(machine.env["LD_LIBRARY_PATH"], "libcuda.so.1")
    has_it = "import ctypes; print(hasattr(ctypes.CDLL('libcuda.so.1'), 'cuCtxRecordEvent'))"
    assert run(machine, sys.executable, "-c", has_it).stdout == "True\n"
    driver.write_bytes(driver.read_bytes().replace(b"cuCtxRecordEvent", b"cuCtxRecordNever"))
    assert run(machine, sys.executable, "-c", has_it).stdout == "False\n"
    run(machine, *pooled.command(program, "virtual", "late"))


@pytest.mark.parametrize(
    "lacks, tried", [([NO_VIRTUAL_MEMORY], ["new-pool"]), ([102, NO_POOLS], ["new-pool", "plain"])]
)
def test_it_falls_back_and_says_so(machine, lacks, tried):
    source = "pool = Pool(); pool.alloc(MIB); print(backend_of(pool))"
    done = python(machine, source, env={"SIMULATED_GPU_LACKS": ",".join(map(str, lacks))})
    assert done.stdout.split() == tried[-1:]
    assert re.findall(r"uses the backend (\S+), not \S+: the card has no", done.stderr) == tried


def test_variables_set_it_up_however_they_are_spelled(machine):
    source = """
pool, gpu, stack = Pool(), Gpu(), c_size_t()
gpu.must("cuCtxGetLimit", byref(stack), 0)
print(backend_of(pool), pool.figure("limit") // MIB, pool.figure("headroom") // MIB, stack.value)
"""
    names = [f"TRANCHE_{name}" for name in ("BACKEND", "POOL_LIMIT", "HEADROOM", "STACK_RESERVE")]
    for values, expected in [
        (["", "", "", ""], "virtual 2048 0 1024"),
        (["new-pool", "1Gi", "128Mi", "off"], "new-pool 1024 128 0"),
        ([" New_Pool", "50 %", "0.0625", "False\n"], "new-pool 1024 128 0"),
    ]:
        env = dict(zip(names, values, strict=True))
        assert python(machine, source, env=env).stdout.strip() == expected
    for name in names:
        source = "pool = Pool(); assert pool.status('alloc', byref(c_uint64()), 1, 0, 0) == INVALID"
        said = python(machine, f"{source}; print(pool.error())", env={name: "4"}).stdout
        assert said.startswith(f'{name}: "4" ')


def test_each_card_has_a_heap_which_its_peers_can_be_given_access_to(machine):
    source = """
pool, gpu = Pool(), Gpu()
def access(block, device):
    return gpu.make("cuMemGetAccess", (ctypes.c_int * 2)(1, device), c_uint64(block))
first, second = pool.alloc(GIB, device=0), pool.alloc(GIB, device=1)
assert first and second and not access(first, 1) and not access(second, 0)
pool.must("enable_peer_access", 0, 1)
assert access(first, 1) and access(pool.alloc(64 * MIB, device=0), 1) and not access(second, 0)
gpu.must("cuCtxEnablePeerAccess", c_void_p(gpu.make("cuDevicePrimaryCtxRetain", 1)), 0)
assert access(second, 0)
pool.free(second)
assert (pool.figure("live", 0), pool.figure("live", 1)) == (GIB + 64 * MIB, 0)
"""
    python(machine, source)


def test_a_lowered_limit_takes_idle_pages_and_moves_a_fraction(machine):
    source = """
from support.limit import change_limit
pool, gpu = Pool(), Gpu()
pool.must("set_limit_fraction", 0, 0.5)
block = pool.alloc(400 * MIB)
gpu.hold_up(0, 3)
pool.free(block)
change_limit(2 * GIB, GIB)
until(lambda: (pool.figure("held"), pool.figure("limit")) == (0, 512 * MIB), 30)
"""
    python(machine, source)


def test_a_limit_that_is_lowered_before_the_allocators_thread_runs_is_followed(machine, tmp_path):
    source, late_threads = tmp_path / "late.c", tmp_path / "late.so"
    source.write_text(LATE_THREADS)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", late_threads, source], check=True)
    program = """
from support.limit import change_limit
pool, gpu = Pool(), Gpu()
pool.must("set_limit_fraction", 0, 0.5)
pool.free(pool.alloc(400 * MIB))
change_limit(2 * GIB, GIB)
until(lambda: (pool.figure("held"), pool.figure("limit")) == (0, 512 * MIB), 30)
"""
    command = (sys.executable, "-c", f"from workloads.pooled import *\n{program}")
    run(machine, "sh", "-c", f'LD_PRELOAD=$LD_PRELOAD:{late_threads} exec "$@"', "-", *command)


@pytest.mark.parametrize("order", ORDERS)
def test_after_growing_one_block_can_be_larger_than_the_first_limit(machine, order):
    source = f"""
from support.limit import change_limit
pool, gpu = start("virtual", "{order}")
pool.free(pool.alloc(MIB))
change_limit(2 * GIB, 8 * GIB)
until(lambda: pool.figure("limit") == 8 * GIB, 30)
assert pool.alloc(5 * GIB)
"""
    python(machine, source)


@pytest.mark.parametrize("order", ORDERS)
def test_managed_memory_gets_idle_memory_or_else_is_out_of_memory(machine, order):
    source = f"""
pool, gpu = start("virtual", "{order}")
pool.free(pool.alloc(1500 * MIB))
assert gpu.alloc_managed(GIB) and not gpu.alloc_managed(GIB)
"""
    python(machine, source)


def test_a_refused_request_is_retried_with_the_heaps_idle_memory(machine):
    fill = "pool, gpu = Pool(), Gpu(); pool.free(pool.alloc(1500 * MIB))\n"
    said = python(machine, fill + "assert gpu.alloc(GIB)").stderr
    assert all("may free cached memory and carry on" in line for line in said.splitlines())
    assert "refused 2048 MiB" in python(machine, fill + "assert not gpu.alloc(2 * GIB)").stderr


PROGRAM = r"""
#include <stdio.h>
#include <tranche.h>
int cuInit(unsigned) __attribute__((weak)), cuMemAlloc_v2(void **, size_t) __attribute__((weak));
int cuCtxSetCurrent(void *) __attribute__((weak));
int main(void) {
    void *block;
    int status = tranche_alloc(&block, 1500 << 20, 0, NULL);
    if (status) return printf("%d %s", status, tranche_last_error()) < 0;
    cuCtxSetCurrent((void *)1);
    return tranche_free(block, NULL) || cuMemAlloc_v2(&block, 1 << 30);
}
"""


def compile_program(folder, compiler, *flags):
    options = ["-Wall", "-Werror", "-pedantic", f"-I{LIBRARIES}/include", f"-L{LIBRARIES}"]
    linking = ["-ltranche", f"-Wl,-rpath,{LIBRARIES}", "-o", folder / "program"]
    command = [*compiler, *options, "-xc", "-", *linking, *flags]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    return folder / "program"


def test_a_c_program_that_is_bound_to_the_driver_at_its_start_gets_idle_memory(machine, tmp_path):
    driver = ["-Wl,-z,now,--no-as-needed", f"-L{machine.env['LD_LIBRARY_PATH']}", "-l:libcuda.so.1"]
    per_thread = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"
    assert run(machine, compile_program(tmp_path, ["cc", "-std=c99"], *driver)).stdout == ""
    failed = run(machine, compile_program(tmp_path, ["cc", per_thread], *driver), share="1Gi")
    assert failed.stdout.startswith("2 out of memory on GPU 0")


def test_what_a_library_looked_up_earlier_is_hooked_and_its_protected_pages_are_left(
    machine, tmp_path
):
    source = r"""
        #include <dlfcn.h>
        #include <sys/mman.h>
        static int (*alloc)(void **, size_t), (*locked[2][512])() __attribute__((aligned(4096)));
        __attribute__((constructor)) static void start(void) {
            locked[0][0] = alloc = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAlloc_v2");
            mprotect(locked[0], 4096, PROT_READ), mprotect(locked[1], 4096, PROT_NONE);
        }
        int take(void) { void *block; return alloc(&block, 1 << 30); }
    """
    command = ["cc", "-std=gnu99", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "early.so"]
    subprocess.run(command, input=source, text=True, check=True)
    steps = "pool, gpu = Pool(), Gpu(); pool.free(pool.alloc(1500 * MIB)); assert early.take() == 0"
    python(machine, f"early = ctypes.CDLL('{tmp_path}/early.so'); {steps}")


def test_pkg_config_and_the_header_give_the_version(machine, tmp_path):
    def ask(*options):
        command = ["pkg-config", f"--with-path={LIBRARIES}/pkgconfig", *options, "tranche"]
        return subprocess.check_output(command, text=True).split()

    source = r"""
        #include <stdio.h>
        #include <tranche.h>
        #if TRANCHE_VERSION >= 200
        int main(void) {
            printf("%d.%d.%d", TRANCHE_VERSION_MAJOR, TRANCHE_VERSION_MINOR, TRANCHE_VERSION_PATCH);
            return tranche_shrink(TRANCHE_ALL_DEVICES);
        }
        #endif
    """
    command = ["cc", "-xc", "-", "-o", tmp_path / "program", *ask("--cflags", "--libs")]
    subprocess.run(command, input=source, text=True, check=True)
    version = subprocess.check_output([TRANCHE, "--version"], text=True).split()[-1]
    assert [run(machine, tmp_path / "program").stdout] == ask("--modversion") == [version]


def test_the_toolkits_stub_is_not_taken_for_the_driver(machine):
    stub = Path(machine.env["LD_LIBRARY_PATH"], "libcuda.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", stub]
    subprocess.run(command, input="int cuInit(void) { return 34; }", text=True, check=True)
    python(machine, "assert Pool().alloc(MIB)")


def test_it_loads_under_glibc_2_17_and_says_when_there_is_no_driver(tmp_path):
    # This machine's libgcc_s needs its own C library, and conda's does not.
    program = compile_program(
        tmp_path,
        OLD_GLIBC_CC,
        f"-Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,{CONDA}/lib",
    )
    said = subprocess.check_output([program], env={"CUDA_VISIBLE_DEVICES": ""}, text=True)
    assert re.match("3 (the NVIDIA driver's library.* cannot be loaded|CUDA does not start)", said)


def test_it_exports_what_the_header_declares():
    header = (LIBRARIES / "include/tranche.h").read_text()
    declared = set(re.findall(r"^(?:int |const char \*)(tranche_\w+)\(", header, re.MULTILINE))
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", LIBRARY], text=True).split()
    internal = re.compile("tranche_(python|torch|cupy|buffer|guard)_")
    assert {name for name in exported if not internal.match(name)} == declared


# Each line compiles only if the header gives a name exactly the type or value that was released.
RELEASED_NAMES = r"""
#include <tranche.h>
int (*alloc)(void **, size_t, int, CUstream) = tranche_alloc;
int (*alloc_aligned)(void **, size_t, size_t, int, CUstream) = tranche_alloc_aligned;
int (*free_block)(void *, CUstream) = tranche_free;
int (*cuda_pool)(CUmemoryPool *, int) = tranche_cuda_pool;
int (*set_backend)(int, enum tranche_backend, CUmemoryPool) = tranche_set_backend;
int (*get)(uint64_t *, int, enum tranche_figure) = tranche_get;
int (*share)(tranche_handle *, void *) = tranche_share;
int (*open_block)(void **, const struct tranche_handle *, int) = tranche_open;
tranche_handle handle;
unsigned char (*bytes)[64] = &handle.bytes;
enum tranche_status status = TRANCHE_INTERNAL_ERROR;
char numbers[TRANCHE_INTERNAL_ERROR == 7 && -TRANCHE_ALL_DEVICES == 1 ? 1 : -1];
CUstream any_stream(void) { return TRANCHE_ANY_STREAM; }
"""


@pytest.mark.parametrize("standard", ["c89", "c11", "c++98", "c++17"])
def test_the_header_keeps_its_types_in_old_and_new_c_and_cpp(standard):
    language = "c++" if "++" in standard else "c"
    options = ["-Wall", "-Werror", "-pedantic", "-fsyntax-only", f"-I{LIBRARIES}/include"]
    command = ["cc", f"-std={standard}", *options, f"-x{language}", "-"]
    subprocess.run(command, input=RELEASED_NAMES, text=True, check=True)
