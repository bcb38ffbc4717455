"""How ordinary images find the driver and the guard, on nodes that give them as mounts."""

import pytest

from harness.cluster import container, pod
from harness.images import COMPAT, MISMATCH, Image, compile_c
from support import until

CUDA_IMAGES_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
LINKED = """#include <stdio.h>
int cuInit(unsigned);
int main(int count, char **arguments) {
    printf("cuInit %d", cuInit(0));
    for (int i = 0; i < count; i++) printf(" [%s]", arguments[i]);
    puts("");
}"""
TRACER = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
int ioctl(int fd, unsigned long request, void *argument) {
    static int told;
    if ((request >> 8 & 255) == 'F' && !told++) write(1, "traced\\n", 7);
    return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(fd, request, argument);
}"""


def image_with_compat(folder, release):
    image = Image(folder)
    image.add_compat(release)
    compile_c(LINKED, image.path("/usr/bin/linked"), f"-L{image.path(COMPAT)}", "-lcuda")
    return image


@pytest.fixture(scope="module")
def older(kubernetes, tmp_path_factory):
    """Its cache lists a driver of its own that is older than the node's, and it sets its own path."""
    image = image_with_compat(tmp_path_factory.mktemp("older"), "575.57.08")
    image.add(image.path("/usr/bin/linked"), "/usr/bin/setuid")
    image.path("/usr/bin/setuid").chmod(0o4755)
    image.path("/usr/bin/script").write_text('#!/bin/sh\nexec linked "$0" "$@"\n')
    image.path("/usr/bin/script").chmod(0o755)
    return image.load("older-compat", LD_LIBRARY_PATH="/opt/own")


@pytest.fixture(scope="module")
def plain(kubernetes, tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("plain"))
    compile_c(TRACER, image.path("/opt/tracer.so"), "-shared", "-fPIC")
    # Nix builds its loader with this name in place of the usual one, which is too short to hold it.
    loader = image.path("/usr/lib64/ld-linux-x86-64.so.2").read_bytes()
    assert b"/etc/ld.so.preload\0" in loader
    image.path("/usr/bin/nix-loader").write_bytes(
        loader.replace(b"/etc/ld.so.preload\0", b"/etc/ld.so.for-nix\0")
    )
    image.path("/usr/bin/nix-loader").chmod(0o755)
    image.path("/etc/ld.so.for-nix").symlink_to("ld-nix.so.preload")
    return image.load("plain-cache", LD_LIBRARY_PATH="/opt/own")


def shell(team, name, script):
    done = team.run_in(name, "sh", "-ec", script)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_triton_is_told_where_the_driver_is_and_the_images_path_is_left_alone(team, plain):
    team.apply(pod("p", "2Gi", containers=[container(image=plain)]))
    assert team.held("p") == (1, 2048)
    assert "libc.so.6" in (cache := shell(team, "p", "ldconfig -p")) and "libcuda" not in cache
    assert shell(team, "p", "echo $LD_LIBRARY_PATH") == "/opt/own\n"
    for folder in ("$TRITON_LIBCUDA_PATH", "/usr/local/nvidia/lib64"):
        for name in ("libcuda.so", "libcuda.so.1"):
            shell(team, "p", f"cmp {folder}/{name} /usr/lib/libcuda.so.1")


def test_the_nodes_driver_wins_over_an_older_one_in_the_images_cache(team, older):
    locked = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    team.apply(pod("p", "2Gi", containers=[container(image=older, securityContext=locked)]))
    assert team.held("p") == (1, 2048)
    assert f"=> {COMPAT}/libcuda.so.1" in shell(team, "p", "ldconfig -p")

    def output(*command):
        return team.run_in("p", *command).stdout

    assert output("linked", "", "a b") == "cuInit 0 [linked] [] [a b]\n"
    assert output("script", "x") == "cuInit 0 [linked] [/usr/bin/script] [x]\n"
    for setting in ("-i", "LD_LIBRARY_PATH=", f"LD_LIBRARY_PATH={CUDA_IMAGES_PATH}"):
        assert output("env", setting, "/usr/bin/linked").startswith("cuInit 0 ")
    assert output("/lib64/ld-linux-x86-64.so.2", "/usr/bin/linked").startswith("cuInit 0 ")
    # A program's own choice stands, as it does under NVIDIA's toolkit.
    assert output("env", f"LD_LIBRARY_PATH={COMPAT}", "linked").startswith(f"cuInit {MISMATCH} ")
    # The loader ignores the variable here, so starting again would never end.
    assert output("timeout", "20", "setuid").startswith("cuInit ")


def test_a_newer_compat_driver_in_the_images_cache_is_kept(team, tmp_path):
    image = image_with_compat(tmp_path, "590.48.01")
    name = image.load("newer-compat", LD_LIBRARY_PATH=CUDA_IMAGES_PATH)
    command = ["sh", "-c", "linked; LD_LIBRARY_PATH=/opt/own linked"]
    app = container(image=name, command=command)
    team.apply(pod("p", "2Gi", containers=[app], restartPolicy="Never"))
    until(lambda: team.phase("p") in ("Succeeded", "Failed"))
    assert team.logs("p") == f"cuInit {MISMATCH} [linked]\n" * 2


def test_a_read_only_volume_where_gke_has_the_driver_does_not_stop_a_pod(team):
    mounts = [{"name": "v", "mountPath": "/usr/local/nvidia", "readOnly": True}]
    volumes = [{"name": "v", "emptyDir": {}}]
    team.apply(pod("p", "2Gi", containers=[container(volumeMounts=mounts)], volumes=volumes))
    assert team.held("p") == (1, 2048)


def test_a_program_built_with_nix_is_limited(team, plain):
    app = container(image=plain, command=["nix-loader", "/usr/bin/gpu-hold", "1Gi"])
    team.apply(pod("p", "2Gi", containers=[app]))
    assert team.held("p") == (1024, 2048)


def traced_pod(name, image, volume, writing=None):
    """As Datadog's injector leaves it: an init container writes the list into a volume."""
    own = {"name": "etc", "mountPath": "/etc/ld.so.preload", "subPath": "list", "readOnly": True}
    app = container(hold="1Gi", image=image, volumeMounts=[own])
    whole = [{"name": "etc", "mountPath": "/v"}]
    init = [container("init", command=["sh", "-c", writing], volumeMounts=whole)] if writing else []
    volumes = [{"name": "etc", **volume}]
    return pod(name, "2Gi", containers=[app], initContainers=init, volumes=volumes)


def test_a_pod_with_its_own_preload_list_is_traced_and_limited(team, plain):
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}}
    team.apply(
        {**settings, "data": {"list": "/opt/tracer.so # and no newline"}},
        traced_pod("written", plain, {"emptyDir": {}}, "echo /opt/tracer.so >/v/list"),
        traced_pod("configured", plain, {"configMap": {"name": "c"}}),
        traced_pod("pipe", plain, {"emptyDir": {}}, "mkfifo /v/list"),
    )
    for name in ("written", "configured"):
        assert team.held(name) == (1024, 2048) and "traced" in team.logs(name)
        assert "out of memory" in team.run_in(name, "env", "-i", "/usr/bin/gpu-hold", "2Gi").stderr
        assert "Read-only" in team.run_in(name, "sh", "-c", "echo >/etc/ld.so.preload").stderr
    assert "from volume etc" in team.event("pipe", "it is not a regular file")
