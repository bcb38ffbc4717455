"""Programs that each run in a process of their own, with the shared allocator, under 8 GiB."""

import ctypes
import gc
import os
import subprocess
import sys

import tranche

GIB = 1 << 30
WORDS = 6 * GIB // 4
PROGRAMS = []


def program(function):
    PROGRAMS.append(function.__name__)
    return function


def raises(kind, step):
    try:
        step()
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def pool():
    return tranche.stats().devices[0]


def natively(function, **variables):
    """The last line that a function prints, in a process whose frameworks are not switched."""
    env = {**os.environ, "TRANCHE_ALLOCATOR": "native", **variables}
    said = subprocess.check_output([sys.executable, __file__, function.__name__], env=env)
    return said.decode().splitlines()[-1]


def with_torch():
    import torch

    x = torch.full((WORDS,), 3, dtype=torch.int32, device="cuda").add_(4)
    assert int(x.min()) == int(x.max()) == 7
    return x


def with_cupy():
    import cupy

    x = cupy.full(WORDS, 3, dtype="int32")
    x += 4
    assert int(x.min()) == int(x.max()) == 7
    return x


def with_jax():
    # Tuning a kernel would take a second copy of its input.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax

    x = jax.jit(lambda: jax.numpy.arange(WORDS, dtype="int32") % 8)()
    assert (int(x.min()), int(x.max()), int(x[-1])) == (0, 7, 7)
    return x


def with_numba():
    from numba import cuda

    @cuda.jit
    def count(x):
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            x[i] = i

    x = cuda.device_array(WORDS, "int32")
    count[1024, 256](x)
    assert (x[1], x[WORDS // 2], x[WORDS - 1]) == (1, WORDS // 2, WORDS - 1)
    return x


def with_rmm():
    import cupy
    import rmm

    buffer = rmm.DeviceBuffer(size=6 * GIB)
    view = cupy.asarray(buffer).view("int32")
    view.fill(7)
    assert int(view.min()) == int(view.max()) == 7
    return buffer


TURNS = [with_jax, with_cupy, with_jax, with_torch, with_numba, with_rmm, with_torch]


def take_turn(turn):
    held = turn()
    assert pool().live >= 6 * GIB, turn
    del held
    # Compiling a kernel leaves Numba's arguments in a cycle.
    if turn is with_numba:
        gc.collect()


@program
def five_frameworks_take_turns():
    """What one framework has freed, the next can have, in a share too small for two."""
    for turn in TURNS:
        take_turn(turn)
    stats = tranche.stats()
    assert stats.on_pool == ("cupy", "jax", "numba", "rmm", "torch") and not stats.off_pool, stats


def jax_and_cupy_take_turns():
    for turn in TURNS[:3]:
        take_turn(turn)


@program
def two_processes_take_turns():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, "follow"], text=True, **pipes) as other:
        for turn in TURNS:
            take_turn(turn)
            print(file=other.stdin, flush=True)
            assert other.stdout.readline() == "done\n"


def follow():
    for turn in reversed(TURNS):
        input()
        take_turn(turn)
        print("done", flush=True)


@program
def cublas_and_cudamalloc_need_no_shrink():
    import torch

    runtime, cublas = ctypes.CDLL("libcudart.so.13"), ctypes.CDLL("libcublas.so.13")

    torch.cuda.mem_get_info()

    def fill_and_free():
        blocks = []
        for size in (GIB, 1 << 21):
            grow = iter(lambda n=size: blocks.append(tranche.empty(n)), 0)
            raises(tranche.OutOfMemoryError, lambda: list(grow))  # noqa: B023
        assert torch.cuda.mem_get_info()[0] < 1 << 23
        blocks.clear()

    fill_and_free()
    assert cublas.cublasCreate_v2(ctypes.byref(ctypes.c_void_p())) == 0
    fill_and_free()
    block = ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(6 * GIB)) == 0
    assert runtime.cudaFree(block) == 0
    # Kernels that have yet to be loaded need room too.
    for step in (
        torch.matmul,
        torch.linalg.solve,
        lambda a, _: torch.fft.ifft(torch.fft.fft(a)).real,
    ):
        eye = torch.eye(64, device="cuda")
        fill_and_free()
        assert torch.allclose(step(eye, eye), eye, atol=1e-5)


@program
def each_framework_raises_its_own_error():
    """A program's handler for its framework's out-of-memory error still catches it."""
    import cupy
    import jax
    import rmm
    import torch
    from numba import cuda

    for kind, take in [
        (torch.cuda.OutOfMemoryError, lambda n: torch.empty(n, n, device="cuda")),
        (cupy.cuda.memory.OutOfMemoryError, lambda n: cupy.empty((n, n))),
        (jax.errors.JaxRuntimeError, lambda n: jax.numpy.ones((n, n)).block_until_ready()),
        (cuda.cudadrv.driver.CudaAPIError, lambda n: cuda.device_array((n, n))),
        (MemoryError, lambda n: rmm.DeviceBuffer(size=n * n)),
    ]:
        error = raises(kind, lambda: take(100_000))  # noqa: B023
        assert "memory" in str(error).lower(), error
        take(100)
    tranche.set_limit("1Gi")
    raises(torch.OutOfMemoryError, lambda: torch.empty(2 * GIB, dtype=torch.int8, device="cuda"))


@program
def torch_keeps_its_books():
    import torch

    x = torch.empty(GIB, dtype=torch.int8, device="cuda")
    small = torch.empty(1, device="cuda")
    assert torch.cuda.memory_allocated() == GIB + 512 <= pool().live
    del x
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (512, GIB + 512)
    assert torch.cuda.memory_reserved() > GIB and "Allocated" in torch.cuda.memory_summary()
    free = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert (
        torch.cuda.mem_get_info()[0] > free + GIB * 0.99
        and torch.cuda.max_memory_allocated() == 512
    )

    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(1 << 20, device="cuda")
    assert any(event.device_memory_usage == 4 << 20 for event in profile.events())
    with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):
        inside = torch.ones(8, device="cuda")
    assert private.snapshot()[0]["address"] == inside.data_ptr() != small.data_ptr()
    assert torch.arange(100_000, device="cuda").flip(0).sort().values.unique().numel() == 100_000


@program
def torch_keeps_its_history_and_fraction():
    import torch

    torch.cuda.memory._record_memory_history()
    x = torch.empty(12345, device="cuda")
    assert any(e["addr"] == x.data_ptr() for e in torch.cuda.memory._snapshot()["device_traces"][0])
    tranche.install("torch", torch_cache=False)
    torch.cuda.set_per_process_memory_fraction(0.1)
    raises(torch.OutOfMemoryError, lambda: torch.empty(GIB, device="cuda"))


@program
def torch_keeps_record_stream():
    import torch

    side = torch.cuda.Stream()
    for _ in range(3):
        x = torch.ones(1 << 20, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(300_000_000)
            total = x.sum()
        x.record_stream(side)
        del x
        zeros = [torch.zeros(1 << 20, device="cuda") for _ in range(8)]
        side.synchronize()
        assert total == 1 << 20 and zeros


def small_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.LazyLinear(10)]
    model, x = nn.Sequential(*layers).cuda(), torch.randn(16, 3, 32, 32, device="cuda")
    model(x)
    return model, x


@program
def torch_keeps_cudnn_benchmark_and_graphs():
    import torch

    torch.backends.cudnn.benchmark = True
    model, x = small_model()
    model(x).sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = model(x)
        for _ in range(3):
            x.normal_()
            take_turn(with_cupy)
            tranche.defragment()
            graph.replay()
            assert torch.equal(y, model(x))


def compiled_losses():
    import torch

    torch.backends.cudnn.deterministic = True
    model, x = small_model()
    compiled = torch.compile(model, mode="reduce-overhead")
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(8):
        optimiser.zero_grad()
        loss = compiled(x).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    manager = torch._inductor.cudagraph_trees.get_manager(0, False)
    assert manager.new_graph_id().id >= 2, "no graphs were recorded"
    print(losses)
    return losses


@program
def torch_compiles_with_graphs_as_it_does_natively():
    """CUDA graphs need calls that a plain pluggable allocator lacks."""
    losses = compiled_losses()
    assert pool().live
    assert natively(compiled_losses) == str(losses)


def add_one(tensor):
    tensor += 1


@program
def torch_shares_tensors_with_other_processes():
    import torch

    before, x = torch.zeros(100, device="cuda"), torch.ones(3 << 20, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(x[5:],))
    child.start()
    child.join()
    assert child.exitcode == 0 and (x[4], x[5], x[-1], before.sum()) == (1, 2, 2, 0)


@program
def a_buffer_goes_to_every_framework():
    import cupy
    import jax
    import torch
    from numba import cuda

    buffer = tranche.empty(1 << 20)
    tensor = torch.from_dlpack(buffer).fill_(5)
    torch.cuda.synchronize()
    assert tensor.data_ptr() == buffer.ptr == cupy.from_dlpack(buffer).data.ptr
    assert cupy.asarray(buffer)[-1] == cuda.as_cuda_array(buffer)[0] == 5
    assert (
        int(jax.numpy.from_dlpack(buffer)[7]) == 5
        and torch.from_dlpack(tranche.empty(0)).numel() == 0
    )
    del buffer
    gc.collect()
    live = pool().live
    assert tensor.max() == 5
    del tensor
    assert pool().live <= live - (1 << 20)


@program
def cupy_keeps_its_pool_object_streams_and_graphs():
    import cupy

    ours = cupy.get_default_memory_pool()
    wanted = {name for name in dir(cupy.cuda.MemoryPool) if not name.startswith("_")}
    assert wanted <= set(dir(ours))
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    memory = cupy.cuda.alloc(GIB)
    sys.setprofile(None)
    assert not calls and ours.used_bytes() == GIB
    del memory
    assert ours.free_bytes() == ours.total_bytes() == GIB
    ours.free_all_blocks()
    ours.set_limit(fraction=0.5)
    assert (ours.total_bytes(), ours.get_limit()) == (0, 4 * GIB) and pool().limit == 8 * GIB

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(1 << 20) * 2 + 1
        stream.begin_capture()
        y = x * 2 + 1
        graph = stream.end_capture()
        others = [cupy.zeros_like(x) for _ in range(4)]
        graph.launch()
        assert y[-1] == 2 * x[-1] + 1 and not any(other.any() for other in others)
    cupy.cuda.set_allocator(None)
    assert "cupy" in tranche.stats().off_pool


def trained_loss():
    import jax
    from jax import numpy as jnp

    x = jax.random.normal(jax.random.key(0), (512, 256))
    weights = [jax.random.normal(jax.random.key(n), (256, 256)) / 16 for n in range(1, 4)]

    def loss(weights):
        y = x
        for w in weights:
            y = jnp.tanh(y @ w)
        return ((y - x) ** 2).mean()

    step = jax.jit(lambda ws: [w - 0.1 * g for w, g in zip(ws, jax.grad(loss)(ws), strict=True)])
    for _ in range(50):
        weights = step(weights)
    print(float(loss(weights)))
    return float(loss(weights))


@program
def jax_trains_as_it_does_natively():
    said = natively(trained_loss, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert abs(trained_loss() - float(said)) < 1e-5 and pool().peak_live > 1 << 20


def install_after_imports():
    import cupy
    import jax
    import torch

    assert torch.cuda.is_available() and set(tranche.stats().off_pool) == {"cupy", "jax", "torch"}
    tranche.install("PyTorch")
    cublas_and_cudamalloc_need_no_shrink()
    torch_keeps_record_stream()
    kept = cupy.ones(1), jax.numpy.ones(1)
    assert "cupy and jax used the GPU" in str(raises(tranche.TooLateError, tranche.install))
    assert kept and tranche.stats().on_pool == ("torch",)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if os.environ.get("TRANCHE_ALLOCATOR") == "native" and sys.argv[1] != "install_after_imports":
        assert not tranche.stats().on_pool
