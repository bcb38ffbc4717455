"""The Python package as `tranche run` provides it, over the simulated driver.

The frameworks here are fakes with just what the adapters touch. `gpu/framework_programs.py` runs
the real ones.
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import LIBRARIES, TRANCHE
from support import pool as c_abi

PRELUDE = """
import os, sys, warnings, tranche
from support import GIB, MIB

def raises(kind, step, *args, **options):
    try:
        step(*args, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind}")

def pool():
    return tranche.stats().devices[0]
"""

# What XLA does with CUDA's default pool, from a library with its name.
XLA = r"""
#include <dlfcn.h>
#define CUDA(name) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))
void *take(unsigned long size) {
    void *pool, *block;
    if (CUDA(cuDeviceGetDefaultMemPool)(&pool, 0)) return 0;
    return CUDA(cuMemAllocFromPoolAsync)(&block, size, pool, 0L) ? 0 : block;
}
int give(void *block) { return CUDA(cuMemFreeAsync)(block, 0L); }
"""
USES_XLA = """
import ctypes, os
from support.cuda import Cuda
xla = ctypes.CDLL(os.path.join(os.path.dirname(__file__), {library!r}))
xla.take.restype = ctypes.c_void_p
def take(size):
    Cuda()
    start()
    return ctypes.c_void_p(xla.take(ctypes.c_size_t(size)))
"""
FAKE_FRAMEWORKS = {
    "jax/__init__.py": USES_XLA.format(library="xla_cuda_plugin.so")
    + "from ._src import xla_bridge\ndef start(): xla_bridge._backends['cuda'] = 1",
    "jax/_src/xla_bridge.py": "_backends = {}",
    "tensorflow/__init__.py": USES_XLA.format(library="libtensorflow_framework.so.2")
    + "from .python.eager import context\ndef start(): context.current._initialized = True",
    "tensorflow/python/eager/context.py": """
import types
class Context:
    def set_logical_device_configuration(self, dev, virtual_devices): pass
current = types.SimpleNamespace(_initialized=False, num_gpus=lambda: 1)
def context_safe(): return current
""",
    "numba/cuda/__init__.py": "",
    "cuda/bindings/driver.py": "CUmemoryPool = int",
    "rmm/__init__.py": "from . import mr",
    "rmm/mr.py": """
import collections
from support.cuda import Cuda
class CudaMemoryResource: pass
class CudaAsyncViewMemoryResource:
    def __init__(self, handle): self.pool_handle = lambda: handle
resources = collections.defaultdict(CudaMemoryResource)
get_per_device_resource, set_per_device_resource = resources.__getitem__, resources.__setitem__
def getDevice(): return Cuda() and 0
def get_current_device_resource(): return resources[getDevice()]
""",
    "tensorrt.py": """
import os
__version__ = os.environ.get("TENSORRT", "10.16.1")
class IGpuAsyncAllocator: pass
class Builder: pass
class Runtime:
    def __init__(self, logger): self.logger = logger
""",
    "torch.py": """
import types
version = types.SimpleNamespace(cuda="13.0")
cuda = types.SimpleNamespace(is_initialized=bool, get_allocator_backend=lambda: "native")
""",
}
XLA_USERS = {
    "jax": ("xla_cuda_plugin.so", "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"),
    "tensorflow": ("libtensorflow_framework.so.2", "TF_GPU_ALLOCATOR", "cuda_malloc_async"),
}


@pytest.fixture(scope="module")
def frameworks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    for name, source in FAKE_FRAMEWORKS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    for name, (library, *_) in XLA_USERS.items():
        command = ["cc", "-std=c99", "-shared", "-fPIC", "-xc", "-", "-o", folder / name / library]
        subprocess.run(command, input=XLA, text=True, check=True)
    return folder


@pytest.fixture
def python(machine, frameworks):
    def run(source, *flags, **variables):
        env = {"PYTHONPATH": f"{machine.env['PYTHONPATH']}:{frameworks}", **variables}
        program = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        done = machine.run("--memory=2Gi", *flags, "--", *program, env=env)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_controls_and_figures(python):
    python("""
        assert pool() == (0, 0, 0, 0, 2 * GIB, 0, "virtual") and len(tranche.stats().devices) == 2
        blocks = [tranche.empty(4 * MIB) for _ in range(10)]
        del blocks[::2]
        assert (pool().live, pool().idle, pool().peak_live) == (20 * MIB, 20 * MIB, 40 * MIB)
        tranche.defragment()
        blocks.append(tranche.empty(20 * MIB))
        assert pool().peak_held == 40 * MIB
        del blocks[1:]
        tranche.shrink()
        tranche.reset_peaks()
        assert pool()[:4] == (4 * MIB,) * 4
        assert "limit of 2048 MiB" in raises(MemoryError, tranche.empty, 3 * GIB)
        assert "no GPU 7" in raises(ValueError, tranche.empty, 1, device=7)
        assert "has started" in raises(ValueError, tranche.set_backend, "plain")
        tranche.set_backend("Plain", device=1)
        assert tranche.empty(1, device=1).device == 1 and tranche.stats().devices[1].backend == "plain"
    """)


def test_a_size_is_the_same_however_it_is_written(python):
    python("""
        from fractions import Fraction
        for size in (GIB, float(GIB), 0.5, Fraction(1, 2), "1Gi", " 1024 MiB", "50%", ".5"):
            tranche.set_limit(None)
            assert pool().limit == 2 * GIB
            tranche.set_limit(size)
            tranche.set_headroom(size, device=0)
            assert (pool().limit, pool().headroom) == (GIB, GIB), size
        for size in (4, 4096, "4", "1,5Gi", "lots", "", "a\\0", -1, 1.5, -0.5, float("nan"), float("inf"), 2**70):
            assert "write" in raises(ValueError, tranche.set_limit, size), size
        raises(TypeError, tranche.set_limit, True)
        assert pool().limit == GIB
    """)


def test_a_limit_above_the_pods_is_said_once_to_have_no_effect(python):
    done = python("""
        tranche.set_limit("8Gi")
        tranche.empty(1)
        tranche.set_headroom("1Mi")
        assert pool().limit == 2 * GIB
    """)
    (line,) = done.stderr.splitlines()
    assert "limit of 8Gi has no effect" in line and "only 2Gi" in line


def test_it_shows_what_holds_the_memory(python):
    source = """
        import jax, tensorflow
        kept = [jax.take(100 * MIB), jax.take(1000), tensorflow.take(GIB), tranche.empty(8 * MIB)]
        assert jax.xla.give(jax.take(4096)) == 0 and tensorflow.take(4096)
        expected = {"tensorflow": GIB + 4096, "jax": 100 * MIB + 1024, "other": 8 * MIB}
        assert list(pool().by_framework.items()) == list(expected.items())
        first, second = tranche.largest_blocks(2)
        assert first == (GIB, "tensorflow", 0, kept[2].value) and second.framework == "jax"
        assert len(tranche.largest_blocks(10**12)) == 5 and not tranche.largest_blocks(device=1)
        said = raises(MemoryError, tranche.empty, GIB)
        assert "1133 MiB in use (tensorflow 1025 MiB, jax 101 MiB, other 8 MiB)" in said
        assert not jax.take(GIB) and not jax.take(GIB)
        print(tranche.stats())
    """
    done = python(source, "--allocator=shared")
    assert done.stdout.splitlines() == [
        "GPU 0: 1.1 GiB live (peak 1.1 GiB), 1.1 GiB held (peak 1.1 GiB), limit 2.0 GiB",
        "  tensorflow    1.0 GiB",
        "  jax         100.0 MiB",
        "  other         8.0 MiB",
        "GPU 1: 0 B live (peak 0 B), 0 B held (peak 0 B), limit 2.0 GiB",
        "On the shared allocator: jax, tensorflow",
    ]
    assert done.stderr.count("jax was refused memory on GPU 0, where the largest holders") == 1


def test_a_watch_has_the_peak_of_its_block_and_can_log(python, tmp_path):
    source = """
        import csv, jax
        tranche.empty(GIB)
        kept, cached = tranche.empty(MIB), jax.take(4096)
        with tranche.watch() as outer:
            tranche.empty(64 * MIB)
            with tranche.watch(log=os.environ["LOG"]) as inner:
                for block in (cached, small := jax.take(1024)):
                    assert jax.xla.give(block) == 0
                raises(MemoryError, tranche.empty, 3 * GIB)
            tranche.reset_peaks()
        tranche.empty(GIB)
        assert (outer.peak, inner.peaks) == (65 * MIB + 4096, (MIB + 5120, 0))
        rows = list(csv.DictReader(open(os.environ["LOG"])))
        assert [(row["action"], row["framework"], int(row["size"]), int(row["live"])) for row in rows[:4]] == [
            ("allocate", "jax", 1024, MIB + 5120),
            ("free", "jax", 4096, MIB + 1024),
            ("free", "jax", 1024, MIB),
            ("refuse", "other", 3 * GIB, MIB),
        ]
        assert int(rows[0]["address"], 16) == small.value
        raises(FileNotFoundError, tranche.watch("/no/such/folder").__enter__)
        with (full := tranche.watch()):
            raises(RuntimeError, full.__enter__)
        full = tranche.watch("/dev/full").__enter__()
        assert "log is incomplete" in raises(tranche.Error, full.__exit__)
    """
    python(source, "--allocator=shared", LOG=str(tmp_path / "log.csv"))


@pytest.mark.parametrize(
    "version, variables, reason",
    [
        ("8.6.1", {}, "supports versions 10.0 to 11.4, and this is 8.6.1"),
        ("8.6.1", {"TRANCHE_ANY_VERSION": "tensorrt"}, "this is 8.6.1"),
        ("12.0.0a1", {}, "to try it, set TRANCHE_ANY_VERSION=tensorrt"),
        ("12.0.0a1", {"TRANCHE_ANY_VERSION": "jax, TensorRT"}, None),
        ("10.0.1", {}, None),
    ],
)
def test_another_version_keeps_its_own_allocator_with_one_warning(
    python, version, variables, reason
):
    source = """
        warnings.simplefilter("error")
        import tensorrt
        tranche.install()
        tranche.install()
        print(hasattr(tensorrt.Builder(), "gpu_allocator"), tranche.stats().off_pool)
    """
    done = python(source, TENSORRT=version, **variables)
    assert done.stdout.startswith(str(reason is None)) and (reason or "{}") in done.stdout
    assert done.stderr.count("tensorrt keeps its own allocator") == (reason is not None)


@pytest.mark.parametrize(
    "module, variable, value, reason",
    [
        ("jax", "XLA_PYTHON_CLIENT_ALLOCATOR", "platform", "ALLOCATOR is set to platform"),
        ("tensorflow", "TF_GPU_ALLOCATOR", "cuda_malloc", "ALLOCATOR is set to cuda_malloc"),
        ("torch", "PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "CACHING is set"),
        ("numba.cuda", "UNUSED", "", "needs the package numba-cuda"),
    ],
)
def test_a_framework_that_is_set_up_otherwise_is_left_alone(
    python, module, variable, value, reason
):
    source = f"import {module}; print(os.environ[{variable!r}], tranche.stats().off_pool)"
    done = python(source, "--allocator=shared", **{variable: value})
    assert done.stdout.startswith(value + " ") and reason in done.stdout and reason in done.stderr


def test_a_memory_limit_in_tensorflow_leaves_it_its_own_allocator(python):
    source = """
        import tensorflow, types
        configure = tensorflow.context.Context().set_logical_device_configuration
        configure("CPU:0", [types.SimpleNamespace(memory_limit=None)])
        assert tranche.stats().on_pool == ("tensorflow",)
        configure("GPU:0", [types.SimpleNamespace(memory_limit=1024)])
        assert "TF_GPU_ALLOCATOR" not in os.environ
        assert "memory_limit" in tranche.stats().off_pool["tensorflow"]
    """
    assert "tensorflow keeps its own allocator" in python(source, "--allocator=shared").stderr


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_fraction_that_a_program_gives_jax_limits_jax_alone(python, variable):
    source = f"""
        import jax
        os.environ[{variable!r}] = ".25"
        assert jax.take(500 * MIB) and not jax.take(16 * MIB) and tranche.empty(GIB)
        assert sum(bool(jax.take(MIB)) for _ in range(20)) == 12
    """
    python(source, "--allocator=shared")


def test_a_buffer_lasts_as_long_as_anything_that_was_made_from_it(python):
    python("""
        import copy, ctypes, struct
        from ctypes import c_char_p, c_void_p, py_object, pythonapi
        pythonapi.PyCapsule_GetPointer.restype = c_void_p
        for name, version, tensor, deleter in [
            (b"dltensor", None, 0, 56), (b"dltensor_versioned", (1, 3), 32, 16)
        ]:
            buffer = tranche.empty(1000)
            assert buffer.__cuda_array_interface__["data"] == (buffer.ptr, False)
            assert buffer.__dlpack_device__() == (2, 0)
            raises(BufferError, buffer.__dlpack__, copy=True)
            raises(TypeError, copy.copy, buffer)
            untaken, capsule = (buffer.__dlpack__(max_version=version) for _ in range(2))
            managed = pythonapi.PyCapsule_GetPointer(py_object(capsule), name)
            *fields, shape = struct.unpack("Qiii4sQ", ctypes.string_at(managed + tensor, 32))
            assert fields == [buffer.ptr, 2, 0, 1, bytes([1, 8, 1, 0])]
            pythonapi.PyCapsule_SetName(py_object(capsule), c_char_p(b"used"))
            del buffer, untaken, capsule
            assert pool().live == 1024 and ctypes.c_int64.from_address(shape).value == 1000
            ctypes.CFUNCTYPE(None, c_void_p).from_address(managed + deleter)(managed)
            assert pool().live == 0
    """)


@pytest.mark.parametrize("name", XLA_USERS)
@pytest.mark.parametrize("order", ["install, import", "import, install", "unchanged"])
def test_xla_is_given_the_shared_allocator(python, name, order):
    _, variable, value = XLA_USERS[name]
    steps = {"install": "tranche.install()", "import": f"import {name} as framework"}
    source = "\n".join(steps.get(step, steps["import"]) for step in order.split(", "))
    source += f"""
assert os.environ[{variable!r}] == {value!r} and "Loader" in type(framework.__loader__).__name__
block = framework.take(GIB)
assert pool().live == GIB and not framework.take(GIB)
assert framework.xla.give(block) == 0 and pool().live == 0
assert tranche.stats()[1:] == (({name!r},), {{}})
"""
    assert "Warning" not in python(source, *["--allocator=shared"] * (order == "unchanged")).stderr


def test_frameworks_that_keep_their_own_allocator_are_named(python):
    done = python("""
        import jax, tensorflow
        assert "no such" in raises(ValueError, tranche.install, "no such")
        tranche.install("TF", "pytorch")
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"
        import torch
        assert jax.take(MIB) and pool().live == 0
        assert "--allocator shared" in raises(tranche.TooLateError, tranche.install)
        import json; print(json.dumps(tranche.stats().off_pool))
    """)
    assert json.loads(done.stdout) == {
        "jax": "tranche.install() has not put it there",
        "tensorflow": "TF_GPU_ALLOCATOR was changed from cuda_malloc_async",
        "torch": "this build of PyTorch lacks libtorch_cuda.so",
    }
    assert "torch keeps its own allocator" in done.stderr


def test_rmm_is_switched_at_its_first_use_and_not_as_it_is_imported(python):
    source = """
        import rmm
        assert not tranche._native.has_cuda_started()
        assert isinstance(rmm.mr.get_current_device_resource(), rmm.mr.CudaAsyncViewMemoryResource)
        assert tranche.stats().on_pool == ("rmm",)
    """
    python(source, "--allocator=shared")


def test_rmm_keeps_a_resource_that_the_program_has_set_before_its_first_use(python):
    source = """
        import rmm
        rmm.mr.set_per_device_resource(0, "its own")
        assert rmm.mr.get_current_device_resource() == "its own" and "rmm" in tranche.stats().off_pool
    """
    python(source, "--allocator=shared")


def test_any_number_of_the_largest_blocks_can_be_listed(python):
    python("""
        buffers = [tranche.empty(512) for _ in range(5000)]
        assert [len(tranche.largest_blocks(n)) for n in (0, 4096, 4097, sys.maxsize)] == [0, 4096, 4097, 5000]
    """)


def test_tensorrt_gets_an_allocator_that_gives_null_for_no_memory(python):
    source = """
        import tensorrt
        from support.pool import Gpu
        allocator, stream = tensorrt.Runtime("log").gpu_allocator, Gpu().stream()
        assert tensorrt.Builder().gpu_allocator is allocator
        for order in ((stream, 1), (0, stream), (0, 0)):
            block = allocator.allocate_async(MIB, 4096, *order)
            assert block % 4096 == 0 and pool().live == MIB
            assert allocator.deallocate_async(block, stream) and pool().live == 0
        assert allocator.deallocate_async(0, 0) and not allocator.deallocate_async(block, 0)
        assert allocator.allocate_async(0, 0, 0, 0) == allocator.allocate_async(4 * GIB, 0, 0, 0) == 0
    """
    assert "TensorRT was refused memory: out of" in python(source, "--allocator=shared").stderr


LOOK_AROUND = """
import os, sys
print([p for p in sys.path if p == "/theirs"], os.environ.get("THEIRS"))
print("libtranche.so" in open("/proc/self/maps").read(), "" in os.environ["PYTHONPATH"].split(":"))
import jax
print(os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR"))
"""


@pytest.mark.parametrize(
    "choices, allocator",
    [
        ([["--allocator", " Shared"]], "cuda_async"),
        ([["-m", "1Gi"]], "None"),
        ([["--allocator=shared"], ["-m", "1Gi"]], "cuda_async"),
        ([["--allocator=shared"], ["--allocator=native"]], "None"),
    ],
)
def test_an_unchanged_program_keeps_its_path_and_its_sitecustomize(
    machine, frameworks, tmp_path, choices, allocator
):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIRS'] += ' ran'")
    # The path is set after the share is, as an image's start-up script would set it.
    path = f"PYTHONPATH=/theirs:{tmp_path}:{frameworks}:{Path(__file__).parents[2]}"
    runs = [word for choice in choices for word in (TRANCHE, "run", *choice, "--")]
    done = machine.run(*runs[2:], "env", path, "THEIRS=it", sys.executable, "-c", LOOK_AROUND)
    expected = ["['/theirs'] it ran", "False False", allocator]
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")


def test_a_program_with_no_path_and_no_sitecustomize_gets_the_package(machine):
    source = "import os, tranche; print('' in os.environ['PYTHONPATH'].split(':'))"
    for setting in ("--unset=PYTHONPATH", "PYTHONPATH="):
        done = machine.run("--allocator=shared", "env", setting, sys.executable, "-c", source)
        assert (done.stdout, done.stderr) == ("False\n", "")


def test_with_no_driver_install_says_so():
    source = PRELUDE + "print(raises(tranche.NoDriverError, lambda: tranche.install() or pool()))"
    path = f"{LIBRARIES}/python:{Path(__file__).parents[2]}"
    env = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    said = subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
    assert "cannot be loaded" in said or "CUDA does not start" in said


C_TYPES = {
    "int": ctypes.c_int,
    "size_t": ctypes.c_size_t,
    "enum tranche_backend": ctypes.c_int,
    "enum tranche_figure": ctypes.c_int,
    "CUstream": ctypes.c_void_p,
    "CUmemoryPool": ctypes.c_void_p,
    "void *": ctypes.c_void_p,
    "const char *": ctypes.c_char_p,
    "void **": ctypes.POINTER(ctypes.c_void_p),
    "CUmemoryPool *": ctypes.POINTER(ctypes.c_void_p),
    "uint64_t *": ctypes.POINTER(ctypes.c_uint64),
}


@pytest.fixture
def native(monkeypatch):
    """The package's table of the library. Importing it does not load the library."""
    monkeypatch.syspath_prepend(LIBRARIES / "python")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("tranche._native")
    for name in [name for name in sys.modules if name.split(".")[0] == "tranche"]:
        del sys.modules[name]


@pytest.fixture
def header():
    text = (LIBRARIES / "include/tranche.h").read_text()
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def test_the_ctypes_table_has_the_types_of_the_header(native, header):
    prototypes = re.findall(
        r"^(int|const char \*) ?tranche_(\w+)\((.*?)\);", header, re.MULTILINE | re.DOTALL
    )
    declared = {name: (result, arguments) for result, name, arguments in prototypes}
    table = {name: (ctypes.c_int, arguments) for name, arguments in native._CHECKED.items()}
    table.update(native._UNCHECKED)
    public = [name for name in table if not re.match("(python|torch|cupy|buffer)_", name)]
    assert len(public) >= 9
    for name in public:
        result, arguments = declared[name]
        types = [re.sub(r"\w+$", "", argument).strip() for argument in arguments.split(",")]
        assert table[name] == (C_TYPES[result], [C_TYPES[each] for each in types if each]), name


def test_the_package_and_these_tests_have_the_numbers_of_the_header(native, header):
    def enum(name):
        body = re.search(rf"enum {name} {{(.*?)}}", header, re.DOTALL)[1]
        return {word: int(number) for word, number in re.findall(r"TRANCHE_(\w+) = (\d+)", body)}

    def numbered(names, prefix=""):
        return {prefix + name.upper().replace("-", "_"): i for i, name in enumerate(names)}

    for module in (native, c_abi):
        assert numbered(module.BACKENDS, "BACKEND_") == enum("tranche_backend")
        assert numbered(module.FIGURES) == enum("tranche_figure")
        assert ctypes.c_void_p(-1).value == module.ANY_STREAM
    assert "#define TRANCHE_ANY_STREAM ((CUstream)-1)\n" in header
    assert f"#define TRANCHE_ALL_DEVICES {native.ALL_DEVICES}\n" in header
    statuses = enum("tranche_status")
    assert {
        statuses["INVALID"]: ValueError,
        statuses["OUT_OF_MEMORY"]: native.OutOfMemoryError,
        statuses["NO_DRIVER"]: native.NoDriverError,
    } == native._EXCEPTIONS
    for name in ("INVALID", "OUT_OF_MEMORY", "NO_DRIVER", "NOT_A_BLOCK", "UNSUPPORTED"):
        assert getattr(c_abi, name) == statuses[name]
