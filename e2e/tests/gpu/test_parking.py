"""The guard of an elastic pool, on the real driver. The tests play the agent."""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.elastic_pool import ElasticPool, calls_cuda_when_loaded
from support import GIB, LIBRARIES, MIB, until

TORCH = """
import torch
torch.manual_seed(0)
weights = torch.randn(1024, 1024, device="cuda")
take = lambda size: torch.ones(size, dtype=torch.uint8, device="cuda")
answer = lambda: [(weights @ weights).sum().item(), *(it[::4096].sum().item() for it in kept)]
kept = []
"""
JAX = """
import jax, jax.numpy as jnp
weights = jax.random.normal(jax.random.key(0), (1024, 1024))
take = lambda size: jnp.ones(size // 4, jnp.int32).block_until_ready()
answer = lambda: [float((weights @ weights).sum()), *(int(it.sum()) for it in kept)]
kept = []
"""
CUPY = """
import cupy
weights = cupy.arange(1 << 20, dtype="f").reshape(1024, 1024) % 7
take = lambda size: cupy.ones(size, "B")
answer = lambda: [float((weights @ weights).sum()), *(int(it.sum()) for it in kept)]
kept = []
"""
SHARED = {"TRANCHE_ALLOCATOR": "shared", "TRANCHE_PYTHONPATH": str(LIBRARIES / "python")}
PROGRAMS = {
    "torch": (TORCH, {}),
    "torch-expandable": (TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": (TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "torch-shared": (TORCH, SHARED),
    "jax": (JAX, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    "cupy": (CUPY, {}),
}
# It parks and restores the process with no guard at work, and gives the seconds that each took.
BY_THE_DRIVER = """
import ctypes, os, time
def timed(*steps):
    began = time.monotonic()
    for step in steps:
        function = getattr(ctypes.CDLL("libcuda.so.1"), f"cuCheckpointProcess{step}")
        assert function(os.getpid(), (ctypes.c_uint64 * 8)()) == 0
    return time.monotonic() - began
timed("Lock", "Checkpoint"), timed("Restore", "Unlock")
"""


def new_pool(card):
    return ElasticPool(card.uuid(), 12 * GIB, dict(os.environ))


@pytest.fixture
def pool(card):
    with new_pool(card) as made:
        yield made


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_grows_is_parked_and_wakes_with_the_same_answer(needs, card, pool, name):
    needs(name.split("-")[0])
    source, env = PROGRAMS[name]
    program = pool.start(f"{source}\nkept.append(take(1 << 20)); answer()", **env)
    pid = program.process.pid

    pool.grant(pool.member().held + 256 * MIB)
    program.begin("kept.append(take(1 << 30)); answer()")
    until(lambda: pool.member().needs, 20, 0.005)
    assert not program.has_answered(0.2)
    assert pool.member().driver_waiters == (name == "torch-async")
    if name == "torch-async":
        pool.grant(12 * GIB)
    else:
        pool.park()
        pool.grant(12 * GIB)
        pool.let_wake()
    expected, held = program.answer(), pool.member().held

    for _ in range(2):
        until(lambda: pool.member().idle_ms >= 2000, 10)
        assert pool.order("park-if-idle") == [None]
        assert pool.reaches("Parked").held == 0 and pid not in card.processes()
        # JAX polls its streams every few seconds.
        time.sleep(6 if name == "jax" else 1)
        assert pool.member().phase == "Parked"
        assert pool.wake(program, "answer()") == expected
        print(f"{name}: {held // MIB} MiB were charged, and then {pool.member().held // MIB}")
        assert abs(pool.member().held - held) <= 16 * MIB
        assert abs(card.processes()[pid] - held) <= 64 * MIB
    assert "tranche:" not in program.said()


@pytest.mark.parametrize("name", ["torch", "torch-shared"])
def test_a_busy_program_is_parked_between_two_steps(needs, pool, name):
    needs("torch")
    source = f"""{TORCH}
import threading
count, graph, done = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), threading.Event()
answer()
with torch.cuda.graph(graph):
    count += 1
def work():
    global steps
    for steps in range(1, 1 << 23):
        graph.replay(), weights @ weights
        if done.is_set():
            return
(worker := threading.Thread(target=work)).start()
"""
    program = pool.start(source, **PROGRAMS[name][1])
    time.sleep(1.5)
    assert pool.order("park-if-idle") == ["Busy"]
    for _ in range(3):
        pool.park()
        pool.let_wake()
        pool.reaches("Awake")
    assert program.run("done.set(); worker.join(); count.item() == steps > 100")


@pytest.mark.parametrize("name", ["torch", "torch-expandable", "torch-shared"])
def test_a_program_that_keeps_allocating_and_waiting_is_parked_again_and_again(needs, pool, name):
    needs("torch")
    source = f"""{TORCH}
import threading
expected, done = answer(), threading.Event()
def work():
    while not done.is_set():
        assert take(60 << 20)[-1].item() == 1
        torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.mem_get_info()
(worker := threading.Thread(target=work)).start()
"""
    program = pool.start(source, **PROGRAMS[name][1])
    for _ in range(5):
        pool.park()
        pool.let_wake()
        pool.reaches("Awake")
    check = (
        "is_alive = worker.is_alive(); done.set(); worker.join(); is_alive and answer() == expected"
    )
    assert program.run(check), program.said()


def test_whichever_call_comes_first_wakes_a_parked_program(needs, pool):
    """Without the guard's gate, the first two crash, and the third fails."""
    needs("torch")
    program = pool.start(f"{TORCH}\nanswer()")
    for call in (
        "torch.cuda.synchronize()",
        "torch.cuda.current_stream().synchronize()",
        "torch.cuda.mem_get_info()",
        "torch.cuda.Event().record()",
        "torch.empty(1 << 20).pin_memory().size()",
        "torch.mm(weights, weights, out=kept[0]).size()",
    ):
        program.run("kept[:] = [torch.empty_like(weights)]")
        pool.park()
        pool.wake(program, call)


def test_a_function_that_was_looked_up_before_cuda_started_wakes_it_too(pool):
    program = pool.start("""
import ctypes
early = ctypes.CDLL("libcuda.so.1").cuCtxSynchronize
from support.cuda import Cuda
cuda = Cuda()
""")
    pool.park()
    assert pool.wake(program, "early()") == 0


@pytest.mark.parametrize("name", ["torch", "torch-shared"])
def test_a_library_that_calls_cuda_as_it_is_loaded_wakes_it(needs, pool, tmp_path, name):
    """Its thread holds the loader's lock while it waits."""
    needs("torch", programs=["cc"])
    program = pool.start(f"{TORCH}\nimport ctypes", **PROGRAMS[name][1])
    expected, library = program.run("answer()"), calls_cuda_when_loaded(tmp_path)
    pool.park()
    assert pool.wake(program, f"ctypes.CDLL('{library}'); answer()") == expected


def test_polling_nvml_neither_hangs_nor_wakes_a_parked_program(needs, pool):
    needs("torch", "pynvml")
    program = pool.start(f"""{TORCH}
from pynvml import *
nvmlInit()
def poll():
    card = nvmlDeviceGetHandleByIndex(0)
    figures = nvmlDeviceGetMemoryInfo(card).total, nvmlDeviceGetUtilizationRates(card).gpu
    nvmlDeviceGetTemperature(card, 0), nvmlDeviceGetPowerUsage(card)
    return figures
poll(), poll()
""")
    pool.park()
    program.begin("poll()")
    assert program.answer(5) == [12 * GIB, 0] and pool.member().phase == "Parked"
    assert pool.wake(program, "nvmlDeviceGetName(nvmlDeviceGetHandleByIndex(0))")


def test_managed_memory_keeps_a_program_on_the_card_and_unharmed(needs, pool):
    needs("cupy")
    program = pool.start(f"{CUPY}\nblock = cupy.cuda.malloc_managed(64 << 20)")
    expected = program.run("answer()")
    assert pool.order() == ["ManagedMemory"] and program.run("answer()") == expected


def test_a_parked_program_forks_and_exits(needs, pool):
    needs("torch")
    program = pool.start(f"{TORCH}\nanswer()")
    pool.park()
    pool.write(wake=1 << 40)
    loader = "torch.utils.data.DataLoader(range(4), num_workers=2, timeout=15)"
    assert program.run(f"[int(it) for it in {loader}]") == [0, 1, 2, 3]
    program.run("answer()")
    pool.park()
    program.process.stdin.close()
    assert program.process.wait(20) == 0


def test_a_parked_program_ends_at_a_signal(needs, pool):
    needs("torch")
    program = pool.start(f"{TORCH}\nanswer()")
    pool.park()
    program.process.terminate()
    assert program.process.wait(5) == -signal.SIGTERM


@pytest.fixture
def fixed(card):
    with new_pool(card) as made:
        limit = made.folder / "limit"
        limit.write_text(limit.read_text().replace("elastic\n", ""))
        yield made


def test_an_awake_program_is_as_fast_as_in_a_fixed_pool(needs, pool, fixed):
    """Processes differ by a few percent with no guard too, so several of each are compared."""
    needs("torch")
    launches = """
began = time.perf_counter()
for _ in range(200):
    out = layers(batch)
torch.cuda.synchronize()
time.perf_counter() - began
"""
    model = f"""{TORCH}
import time
torch.set_grad_enabled(False)
layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.LayerNorm(64)).cuda()
batch = weights[:8, :64].clone()
"""
    with ThreadPoolExecutor() as threads:
        programs = list(threads.map(lambda of: of.start(model), [fixed, pool] * 5))
    for program in programs:
        os.sched_setaffinity(program.process.pid, [max(os.sched_getaffinity(0))])
    rounds = [[program.run(launches) for program in programs] for _ in range(41)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    speed = statistics.median(times[::2]) / statistics.median(times[1::2])
    print(f"small kernels ran at {speed:.3f} of their speed in a fixed pool")
    print(f"  in ms, fixed and elastic in turn: {[round(1e3 * each, 2) for each in times]}")
    assert speed >= 0.99


# The most time to park and to wake, over the driver's own.
@pytest.mark.parametrize(
    ("name", "tensor_mib", "most_out", "most_in"),
    [("torch", 64, 1.15, 1.15), ("torch-shared", 64, 0.35, 0.4), ("torch-shared", 4, 0.35, 0.6)],
)
def test_8_gib_are_parked_and_woken_in_time(
    needs, pool, fixed, name, tensor_mib, most_out, most_in
):
    needs("torch")
    source = f"{TORCH}\nkept += [take({tensor_mib} << 20) for _ in range({8192 // tensor_mib})]"
    with ThreadPoolExecutor() as threads:
        plain = threads.submit(fixed.start, source)
        program, plain = pool.start(source, **PROGRAMS[name][1]), plain.result()
    expected, drivers, ours = program.run("answer()"), [], []
    assert plain.run("answer()") == expected
    for _ in range(2):
        drivers.append(plain.run(BY_THE_DRIVER))
        began = time.monotonic()
        pool.park()
        parked = time.monotonic()
        pool.wake(program, "torch.cuda.synchronize()")
        ours.append((parked - began, time.monotonic() - parked))
        assert program.run("answer()") == expected
    (out, back), (drivers_out, drivers_back) = (
        map(min, zip(*times, strict=True)) for times in (ours, drivers)
    )
    print(f"{name}, {tensor_mib} MiB: out in {out:.2f} s, {out / drivers_out:.2f} of the driver's")
    print(f"  and back in {back:.2f} s, {back / drivers_back:.2f} of the driver's")
    assert out <= most_out * drivers_out and back <= most_in * drivers_back


def test_a_program_with_a_compute_limit_is_parked_and_is_still_limited_when_it_wakes(needs, pool):
    needs("torch")
    (pool.folder / "compute").write_text(
        "tranche-compute 1\ncard 0 whole 512 100000 0 20000\nend\n"
    )
    program = pool.start(f"""{TORCH}
import time
def longest_wait():
    waits = [0]
    while sum(waits) < 1:
        began = time.monotonic()
        (weights @ weights).sum().item()
        waits.append(time.monotonic() - began)
    return sorted(waits)[-5]
""")
    expected = program.run("answer()")
    for _ in range(3):
        until(lambda: program.run("longest_wait()") > 0.07, 10)
        pool.park()
        assert pool.wake(program, "answer()") == expected
    assert program.said() == ""
