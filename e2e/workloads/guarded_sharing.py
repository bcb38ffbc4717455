"""More programs for `test_guard.py`: memory that passes between processes."""

import os
import resource
import signal
import socket
import tempfile

from support import GIB, MIB, rm
from support.cuda import Cuda
from workloads.guarded import finish, forking, free_now, in_child


def charged(client):
    """What the pool is charged, in MiB. That must be what the card has lost."""
    free, total = client.sizes()
    assert total - free == client.on_card()
    return (total - free) // MIB


def exported_memory_is_charged_once_until_its_last_descriptor_closes():
    c = rm.Client()
    for export in (c.export, c.export_one):
        block = c.memory(600 * MIB)
        first, second = export(block), export(block)
        copy = os.dup(first)
        c.free(block)
        for fd in (first, second, copy):
            assert charged(c) == 600 and not c.memory(600 * MIB)
            os.close(fd)
        assert charged(c) == 0


def exporting_at_an_index_again_releases_its_old_block():
    c, fd = rm.Client(), None
    for index in (0, 1, 0, 0, 1):
        block = c.memory(300 * MIB)
        fd = c.export(block, fd, index)
        c.free(block)
    assert charged(c) == 600


def an_import_outlives_the_descriptor_and_the_creator():
    ours, theirs = socket.socketpair()

    def creator():
        c = rm.Client()
        socket.send_fds(theirs, [b"x"], [c.export(c.memory(600 * MIB))])
        os.kill(os.getpid(), signal.SIGKILL)

    in_child(creator).join()
    c = rm.Client()
    (fd,) = socket.recv_fds(ours, 1, 1)[1]
    handle = c.import_from(fd)
    os.close(fd)
    assert charged(c) == 600
    c.free(handle)
    assert charged(c) == 0


def descriptors():
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")}


def from_another_container(client):
    """An exported block, on another file than the client's own."""
    with tempfile.TemporaryFile() as device:
        return client.export(client.memory(MIB), os.dup(device.fileno()))


def imports_take_no_descriptors():
    c = rm.Client()
    fd = c.export(c.memory(2 * MIB))
    before = descriptors()
    assert all(c.import_from(fd) for _ in range(1100))
    assert descriptors() == before and charged(c) == 2


def imports_from_another_container_take_none_that_select_could_use():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    c = rm.Client()
    fd = from_another_container(c)
    before = descriptors()
    handles = [c.import_from(fd) for _ in range(1100)]
    assert descriptors() - before == set(range(1024, 2124))
    for handle in handles:
        c.free(handle)
    assert descriptors() == before


def imports_never_use_up_the_programs_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    c = rm.Client()
    fd = from_another_container(c)
    assert all(c.import_from(fd) for _ in range(100))
    assert len(os.listdir("/proc/self/fd")) <= 35


def offer_to_another_pod(connection):
    c, peer = rm.Client(), socket.socket(fileno=connection)
    exported, named = c.memory(600 * MIB), c.memory(300 * MIB)
    assert c.share(named)
    socket.send_fds(peer, [f"{c.client} {named}".encode()], [fd := c.export(exported)])
    os.close(fd)
    peer.recv(1)
    c.free(c.client)


def take_from_another_pod(connection):
    c, peer = rm.Client(), socket.socket(fileno=connection)
    name, (fd,), *_ = socket.recv_fds(peer, 100, 1)
    name = [int(number) for number in name.split()]

    own = c.memory(800 * MIB)
    assert not c.import_from(fd) and not c.open(*name) and c.sizes()[0] == 224 * MIB
    c.free(own)
    handles = [c.import_from(fd), c.open(*name)]
    assert all(handles) and c.sizes()[0] == 124 * MIB

    def sibling():
        other = rm.Client()
        assert other.import_from(fd) and other.open(*name) and other.sizes()[0] == 124 * MIB

    finish(in_child(sibling))
    os.close(fd)
    peer.send(b"x")
    assert peer.recv(1) == b"" and charged(c) == 900
    for handle in handles:
        c.free(handle)
    assert charged(c) == 0


def memory_opened_by_its_handle_stays_charged_until_its_holders_go():
    c, opened = rm.Client(), forking.Event()
    block = c.memory(600 * MIB)
    assert c.share(block)

    def holder():
        other = rm.Client()
        first, _second = other.open(c.client, block), other.open(c.client, block)
        other.free(first)
        opened.set()
        signal.pause()

    child = in_child(holder)
    assert opened.wait(30)
    c.free(block)
    assert charged(c) == 600
    child.kill()
    child.join()
    assert charged(c) == 0


def a_shared_block_that_nobody_took_goes_with_its_creator():
    def creator():
        c = rm.Client()
        os.close(c.export(c.memory(600 * MIB)))
        assert charged(c) == 600

    finish(in_child(creator))
    assert free_now() == GIB and charged(rm.Client()) == 0


def deep_binding_does_not_get_past():
    cuda = Cuda(mode=os.RTLD_DEEPBIND)
    assert cuda.info()[1] == GIB and not cuda.alloc(GIB)
