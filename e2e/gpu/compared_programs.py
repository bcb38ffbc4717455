"""Programs that know nothing of Tranche. Each prints what it saw, which must be the same on the
shared allocator as on its frameworks' own. They run under 8 GiB."""

import json
import os
import subprocess
import sys
import tempfile

MIB, GIB = 1 << 20, 1 << 30
# Each program's frameworks, and the variables that it is started with.
PROGRAMS = {}
SIZES = [1, 200, 300, 700, 5000, MIB + 1]

SEGMENTS_FROM_THE_DRIVER = """
#include <dlfcn.h>
#define CUDA(name) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))
void *take(long size) { void *block; return CUDA(cuMemAlloc_v2)(&block, size) ? 0 : block; }
void give(void *block) { CUDA(cuMemFree_v2)(block); }
"""


def program(*frameworks, **variables):
    def add(function):
        PROGRAMS[function.__name__] = frameworks, variables
        return function

    return add


def outcome(step):
    """The kind of error that a step raises, if any."""
    try:
        step()
    except Exception as error:  # noqa: BLE001
        return type(error).__name__
    return None


def tensor(size):
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


def torch_figures():
    import torch

    stats = torch.cuda.memory_stats()
    for moment in ("current", "peak"):
        assert stats[f"reserved_bytes.all.{moment}"] >= stats[f"allocated_bytes.all.{moment}"]
    kinds = ("allocation", "allocated_bytes", "active_bytes", "requested_bytes")
    return {key: value for key, value in stats.items() if key.startswith(kinds)}


@program("torch")
def torch_alignment_and_statistics():
    import torch

    small, large = [tensor(size) for size in SIZES[:-1]], tensor(64 * MIB)
    seen = [[each.data_ptr() % 512 for each in small], torch_figures()]
    del large, small[::2]
    seen.append(torch_figures())
    torch.cuda.reset_peak_memory_stats()
    raw = torch.cuda.caching_allocator_alloc(32 * MIB)
    tensor(128 * MIB)
    torch.cuda.caching_allocator_delete(raw)
    return [*seen, torch_figures(), outcome(lambda: tensor(9 * GIB))]


@program("torch")
def torch_peaks_and_deleters_in_a_private_pool():
    import torch

    kept = tensor(64 * MIB)
    tensor(GIB)
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        inside = tensor(GIB)
    seen = [torch._C._has_Standard_Deleter(inside.untyped_storage()._cdata), torch_figures()]
    tensor(32 * MIB)
    del inside, kept
    return [*seen, torch_figures()]


@program("torch")
def torch_reserves_what_another_allocator_gives_it():
    """vLLM's sleep mode keeps its weights so, and sizes its KV cache by what is not reserved."""
    import torch

    def not_reserved():
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["cc", "-std=c99", "-shared", "-fPIC", "-xc", "-", "-o", library.name]
        subprocess.run(command, input=SEGMENTS_FROM_THE_DRIVER, text=True, check=True)
        other = torch.cuda.memory.CUDAPluggableAllocator(library.name, "take", "give")
    kept, private = tensor(64 * MIB), torch.cuda.MemPool(other.allocator())
    before = not_reserved()
    with torch.cuda.use_mem_pool(private):
        weights = tensor(GIB)
    tensor(512 * MIB)
    rise = not_reserved() - before
    del weights, kept, private
    return round(rise / (64 * MIB))


@program("torch")
def torch_lists_its_tensors_in_a_snapshot():
    """SGLang finds its weights so."""
    import torch

    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        inside = tensor(32 * MIB)
    tensors = [*map(tensor, SIZES[:-1]), tensor(64 * MIB), inside]
    segments = torch.cuda.memory_snapshot()
    blocks = [block for segment in segments for block in segment["blocks"]]
    sizes = {each["address"]: each["size"] for each in blocks if each["state"] != "inactive"}
    keys = sorted({tuple(sorted(each)) for each in segments + blocks})
    seen = [len(sizes), [sizes[each.data_ptr()] for each in tensors], len(private.snapshot())]
    del tensors, inside
    return [*seen, keys]


@program("torch")
def the_driver_describes_a_tensor_to_ucx():
    """These are the questions by which UCX, and so NIXL, chooses how to send memory."""
    from ctypes import byref, c_int, c_uint64

    import torch

    from support.cuda import Cuda

    weights, cuda = tensor(64 * MIB), Cuda()
    inside = c_uint64(weights.data_ptr() + 5 * MIB)

    def ask(name):
        answer = c_uint64()
        return cuda.api.cuPointerGetAttribute(byref(answer), name, inside), answer.value

    context, handle = c_uint64(), c_uint64()
    cuda.must("cuCtxGetCurrent", byref(context))
    own_context, memory_type, sync_memops, managed, device, has_ipc, handle_types = (
        1,
        2,
        6,
        8,
        9,
        10,
        14,
    )
    seen = [ask(own_context) == (0, context.value)]
    seen += map(ask, (memory_type, managed, device, has_ipc, handle_types))
    seen.append(cuda.api.cuMemRetainAllocationHandle(byref(handle), inside))
    seen.append(cuda.api.cuPointerSetAttribute(byref(c_int(1)), sync_memops, inside))
    return [*seen, torch.ones(8, device="cuda").sum().item()]


@program("torch", PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.25")
def torch_follows_a_fraction_from_the_environment():
    return [outcome(lambda size=size: tensor(size)) for size in (GIB, 3 * GIB)]


@program("torch", PYTORCH_CUDA_ALLOC_CONF="roundup_power2_divisions:[256:2,>:4]")
def torch_follows_rounding_from_the_environment():
    kept = tensor(70 * MIB)
    return torch_figures(), len(kept)


def receive(inbox, outbox):
    tensors = inbox.get()
    storages = len({each.untyped_storage().data_ptr() for each in tensors})
    outbox.put([storages, [int(each[0]) for each in tensors[::50]]])


@program("torch")
def torch_sends_views_and_small_tensors_to_a_worker():
    import torch

    context, whole, seen = torch.multiprocessing.get_context("spawn"), tensor(2 * GIB), []
    for tensors in (whole.chunk(300), [tensor(1000) for _ in range(1000)]):
        for number, each in list(enumerate(tensors))[::50]:
            each[:1].copy_(torch.tensor([number // 50], dtype=torch.uint8))
        inbox, outbox = context.Queue(), context.Queue()
        worker = context.Process(target=receive, args=(inbox, outbox))
        worker.start()
        inbox.put(tensors)
        seen.append(outbox.get(timeout=60))
        worker.join()
    return seen


@program("torch")
def torch_peak_with_a_graph():
    import torch

    tensor(GIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor(GIB).zero_()
    return torch.cuda.max_memory_allocated() // (64 * MIB)


# Inductor would otherwise choose among reductions by timing them.
@program("torch", TORCHINDUCTOR_DETERMINISTIC="1")
def torch_trains_with_graphs_keeps_the_logits_and_evaluates():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Dropout(0.0), torch.nn.Linear(64, 8)
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(32, 64, device="cuda")
    compiled, losses = torch.compile(model, mode="reduce-overhead"), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for _ in range(4):
            optimiser.zero_grad()
            logits = compiled(batch)
            logits.square().mean().backward()
            optimiser.step()
        with torch.no_grad():
            losses.append(compiled(batch).square().mean().item())
    return losses, list(logits.shape)


@program("cupy", "torch")
def cupy_has_figures_and_a_limit_of_its_own():
    import cupy

    pool, of_torch = cupy.get_default_memory_pool(), tensor(GIB)
    arrays = [cupy.empty(size, "uint8") for size in SIZES]
    seen = [[each.data.ptr % 512 for each in arrays], pool.used_bytes(), pool.get_limit()]
    pool.set_limit(256 * MIB)
    steps = [lambda size=size: cupy.empty(size * MIB, "uint8") for size in (100, 300)]
    steps.append(lambda: tensor(GIB))
    return [*seen, pool.get_limit(), *map(outcome, steps), len(of_torch)]


@program("cupy")
def cupy_calls_a_memory_hook():
    import cupy

    sizes = []

    class Hook(cupy.cuda.MemoryHook):
        name = "sizes"

        def malloc_postprocess(self, size, **_):
            sizes.append(size)

    before = cupy.empty(100, "uint8")
    with Hook():
        cupy.empty(1000, "uint8")
    return sizes, before.size


@program("jax", XLA_PYTHON_CLIENT_MEM_FRACTION=".25", XLA_FLAGS="--xla_gpu_autotune_level=0")
def jax_follows_a_fraction():
    import jax

    def fill(size):
        return int(jax.numpy.ones(size // 4, "int32")[-1])

    return [fill(256 * MIB), outcome(lambda: fill(3 * GIB))]


@program("rmm", "cupy")
def cupy_allocates_from_rmm_as_cudf_has_it_do():
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy.cuda.set_allocator(rmm_cupy_allocator)
    if ours := sys.modules.get("tranche"):
        assert ours.stats().on_pool == ("cupy", "rmm"), ours.stats()
    return [cupy.empty(1000).data.ptr % 256, outcome(lambda: cupy.empty(9 * GIB, "uint8"))]


@program("rmm")
def rmm_is_imported_before_a_fork():
    import rmm

    if not (child := os.fork()):
        os._exit(outcome(lambda: rmm.DeviceBuffer(size=MIB)) is not None)
    return os.waitpid(child, 0)[1], rmm.DeviceBuffer(size=MIB).size


if __name__ == "__main__":
    seen = globals()[sys.argv[1]]()
    ours = sys.modules.get("tranche")
    print(json.dumps({"seen": seen, "shared": bool(ours and ours.stats().devices[0].peak_held)}))
