"""Taking memory through Vulkan and OpenGL. They need the Vulkan loader and libglvnd's EGL."""

import ctypes
from ctypes import CFUNCTYPE, byref, c_uint, c_void_p

from support import MIB
from support.rm import block, field

OUT_OF_DEVICE_MEMORY = -2


def vulkan(undo):
    api = ctypes.CDLL("libvulkan.so.1")
    instance, card, device = c_void_p(), c_void_p(), c_void_p()
    assert api.vkCreateInstance(block(64, (0, "I", 1)), None, byref(instance)) == 0
    assert api.vkEnumeratePhysicalDevices(instance, byref(c_uint(1)), byref(card)) >= 0
    priority = block(4, (0, "f", 1))
    queue = block(40, (0, "I", 2), (24, "I", 1), (32, "Q", priority))
    wanted = block(72, (0, "I", 3), (20, "I", 1), (24, "Q", queue))
    assert api.vkCreateDevice(card, wanted, None, byref(device)) == 0
    api.vkGetPhysicalDeviceMemoryProperties(card, kinds := block(520))
    on_card = next(i for i in range(field(kinds, 0)) if field(kinds, 4 + 8 * i) == 1)
    piece = block(32, (0, "I", 5), (16, "Q", 256 * MIB), (24, "I", on_card))
    while not (status := api.vkAllocateMemory(device, piece, None, byref(memory := c_void_p()))):
        undo.callback(api.vkFreeMemory, device, memory, None)
        yield
    assert status == OUT_OF_DEVICE_MEMORY


def opengl(undo):
    """The driver puts what it is refused in host memory, so this stops by itself at 8 GiB."""
    egl = ctypes.CDLL("libEGL.so.1")
    egl.eglGetProcAddress.restype = c_void_p

    def call(name, *args):
        function = CFUNCTYPE(c_void_p, *[c_void_p] * len(args))
        return function(egl.eglGetProcAddress(name.encode()))(*args)

    card, texture_2d = c_void_p(), 0x0DE1
    call("eglQueryDevicesEXT", 1, byref(card), byref(c_uint()))
    display = call("eglGetPlatformDisplayEXT", 0x313F, card, None)
    call("eglInitialize", display, None, None)
    call("eglBindAPI", 0x30A2)
    context = call("eglCreateContext", display, None, None, None)
    assert context
    call("eglMakeCurrent", display, None, None, context)
    undo.callback(call, "eglTerminate", display)
    undo.callback(call, "eglMakeCurrent", display, None, None, None)
    for _ in range(32):
        call("glGenTextures", 1, byref(texture := c_uint()))
        call("glBindTexture", texture_2d, texture.value)
        call("glTexStorage2D", texture_2d, 1, 0x8058, 8192, 8192)
        call("glClearTexImage", texture.value, 0, 0x1908, 0x1401, block(4, (0, "I", 7)))
        call("glFinish")
        yield


ROUTES = [vulkan, opengl]
