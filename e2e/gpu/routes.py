"""Takes memory by one route until it is refused, and then goes on: routes.py NAME."""

import contextlib
import sys
from ctypes import c_size_t

from gpu import cuda_routes, graphics_routes
from support import GIB
from support.cuda import Cuda

ROUTES = {route.__name__: route for route in cuda_routes.ROUTES + graphics_routes.ROUTES}


def take(name):
    """Runs under the limit. It stops after each piece, so that the card is seen at every step."""
    with contextlib.ExitStack() as undo:
        for _ in ROUTES[name](undo):
            print("piece", flush=True)
            input()
    cuda = Cuda()
    pointer = cuda.alloc(2 * GIB)
    assert pointer, "the memory did not come back"
    cuda.must("cuMemsetD8_v2", pointer, 1, c_size_t(2 * GIB))
    cuda.must("cuCtxSynchronize")


if __name__ == "__main__":
    take(sys.argv[1])
