"""Takes memory through Vulkan and then OpenGL, and opens the video libraries."""

import contextlib
import ctypes
import json

from gpu.graphics_routes import opengl, vulkan
from support.nvml import Card

report = {}
for route in (vulkan, opengl):
    with contextlib.ExitStack() as undo:
        report[route.__name__] = max(Card().memory().used for _ in route(undo))

version = ctypes.c_uint32()
ctypes.CDLL("libnvidia-encode.so.1").NvEncodeAPIGetMaxSupportedVersion(ctypes.byref(version))
report["encoder"] = version.value
report["decoder"] = hasattr(ctypes.CDLL("libnvcuvid.so.1"), "cuvidCreateDecoder")
print("report", json.dumps(report))
