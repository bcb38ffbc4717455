"""More programs for `test_guard.py`: managed memory."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

from support import GIB, MIB, rm
from support.cuda import OUT_OF_MEMORY, Cuda


def move_and_compare(cuda, pointer, size, card):
    """Moves a range to a card, whose charge must then cover what it has lost."""
    client = rm.Client(card=card)
    before = client.on_card()
    cuda.must("cuMemPrefetchAsync", pointer, c_size_t(size), card, None)
    free, total = client.sizes()
    assert before + size == client.on_card() <= total - free


def managed_memory_is_charged_until_it_is_freed():
    cuda = Cuda()
    first = cuda.alloc_managed(600 * MIB)
    assert first and not cuda.alloc_managed(600 * MIB) and not cuda.alloc(600 * MIB)
    move_and_compare(cuda, first, 600 * MIB, 0)
    before = cuda.info()[0]
    cuda.free(first)
    assert cuda.info()[0] == before + 600 * MIB and rm.Client().on_card() < 100 * MIB


def managed_memory_is_charged_on_a_card_that_is_used_later():
    cuda, second = Cuda(), rm.Client(card=1)
    pointer, in_the_way = cuda.alloc_managed(600 * MIB), second.memory(600 * MIB)
    assert not cuda.may("cuDevicePrimaryCtxRetain", byref(c_void_p()), 1)
    assert second.sizes()[0] == 424 * MIB and second.on_card() == 600 * MIB
    second.free(in_the_way)
    cuda.use(1)
    move_and_compare(cuda, pointer, 600 * MIB, 1)
    assert not cuda.alloc(600 * MIB)
    cuda.free(pointer)
    assert cuda.alloc(600 * MIB)


def too_much_managed_memory_is_out_of_memory_through_the_drivers_lookup_too():
    cuda, found = Cuda(), c_void_p()
    cuda.must("cuGetProcAddress_v2", b"cuMemAllocManaged", byref(found), 12000, c_uint64(), None)
    allocate = ctypes.CFUNCTYPE(ctypes.c_int)(found.value)
    assert allocate(byref(c_uint64()), c_size_t(2 * GIB), 1) == OUT_OF_MEMORY
