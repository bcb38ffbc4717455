"""Programs whose effects `top` and the agent should see."""

import json
import subprocess
import time
from ctypes import byref, c_void_p

from support import GIB, TRANCHE
from support.cuda import Cuda

WILD_WRITE = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry wild() { .reg .b64 a; .reg .b32 v; mov.u64 a, 4096; mov.u32 v, 1; st.global.u32 [a], v; ret; }"""


def write_out_of_bounds():
    cuda, module, kernel = Cuda(), c_void_p(), c_void_p()
    cuda.must("cuModuleLoadData", byref(module), WILD_WRITE)
    cuda.must("cuModuleGetFunction", byref(kernel), module, b"wild")
    cuda.must("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    assert cuda.api.cuCtxSynchronize() != 0


def count_with_the_allocator():
    """A refusal counts whether or not the allocator can then make room."""
    import tranche

    def refusals():
        shown = subprocess.check_output([TRANCHE, "top", "--local", "-o", "json"])
        return max(pool["refusals"] or 0 for pool in json.loads(shown)["pools"])

    cuda = Cuda()
    # Now and then the allocator's own thread makes room before the guard's last try. Then nothing is refused.
    for _ in range(10):
        tranche.empty(3 * GIB)
        block = cuda.alloc(3 * GIB)
        assert block
        if refusals():
            break
        cuda.free(block)
    assert refusals() == 1
    time.sleep(0.2)  # Refusals within 0.1 s count as one.
    assert not cuda.alloc(3 * GIB) and refusals() > 1
