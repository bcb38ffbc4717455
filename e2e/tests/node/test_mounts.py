"""How images find the driver on a node whose container runtime has no CDI."""

import pytest

from harness.cluster import container, pod, settings, settle
from harness.images import COMPAT, CUDA_IMAGES_PATH, MISMATCH, Image, image_with_compat
from support import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def mounts(kubernetes):
    with settings(kubernetes, "node.injection=mounts"):
        settle(kubernetes)
        until(lambda: kubernetes.get("gpunode", "node2")["status"]["injection"] == "mounts")
        yield


@pytest.fixture(scope="module")
def older(kubernetes, tmp_path_factory):
    """Its cache lists a driver of its own that is older than the node's, and it sets its own path."""
    image = image_with_compat(tmp_path_factory.mktemp("older"), "575.57.08")
    image.add(image.path("/usr/bin/linked"), "/usr/bin/setuid")
    image.path("/usr/bin/setuid").chmod(0o4755)
    image.path("/usr/bin/script").write_text('#!/bin/sh\nexec linked "$0" "$@"\n')
    image.path("/usr/bin/script").chmod(0o755)
    return image.load("older-compat", LD_LIBRARY_PATH="/opt/own")


def test_triton_is_told_where_the_driver_is_and_the_images_path_is_left_alone(team, tmp_path):
    plain = Image(tmp_path).load("plain-mounts", LD_LIBRARY_PATH="/opt/own")
    team.apply(pod("p", "2Gi", containers=[container(image=plain)]))
    assert team.held("p") == (1, 2048)
    assert "libc.so.6" in (cache := team.shell("p", "ldconfig -p")) and "libcuda" not in cache
    assert team.shell("p", "echo $LD_LIBRARY_PATH") == "/opt/own\n"
    for folder in ("$TRITON_LIBCUDA_PATH", "/usr/local/nvidia/lib64"):
        for name in ("libcuda.so", "libcuda.so.1"):
            team.shell("p", f"cmp {folder}/{name} /usr/lib/libcuda.so.1")


def test_the_nodes_driver_wins_over_an_older_one_in_the_images_cache(team, older):
    locked = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    team.apply(pod("p", "2Gi", containers=[container(image=older, securityContext=locked)]))
    assert team.held("p") == (1, 2048)
    assert f"=> {COMPAT}/libcuda.so.1" in team.shell("p", "ldconfig -p")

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
