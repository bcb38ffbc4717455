"""How ordinary images get the driver and the guard, through the agent's CDI specification."""

import json
import os

import pytest

from harness.cluster import container, ours, pod, send_signal
from harness.images import COMPAT, CUDA_IMAGES_PATH, MISMATCH, Image, compile_c, image_with_compat
from harness.node import STATE, Node
from support import until

TRACER = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
int ioctl(int fd, unsigned long request, void *argument) {
    static int told;
    if ((request >> 8 & 255) == 'F' && !told++) write(1, "traced\\n", 7);
    return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(fd, request, argument);
}"""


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


def test_a_container_gets_the_driver_in_its_cache_with_graphics_and_only_its_own_card(
    kubernetes, team, plain
):
    node = Node(kubernetes)
    locked = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    app = container(image=plain, securityContext=locked)
    team.apply(pod("p", "2Gi", containers=[app], annotations=ours(gpu_uuids=node.cards[1])))
    assert team.held("p") == (1, 2048) and node.status()["injection"] == "cdi"

    cache = team.shell("p", "ldconfig -p")
    assert "=> /usr/lib/x86_64-linux-gnu/libc.so.6" in cache
    icd_files = [
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    ]
    graphics = [json.loads(team.shell("p", f"cat {f}"))["ICD"]["library_path"] for f in icd_files]
    for name in ("libcuda.so", "libcuda.so.1", "libnvcuvid.so.1", *graphics):
        assert f"{name} (libc6,x86-64) => /usr/lib/{name}\n" in cache
        for folder in ("/usr/lib64", "$TRITON_LIBCUDA_PATH", "/usr/local/nvidia/lib64"):
            team.shell("p", f"test -s /usr/lib/{name}; cmp {folder}/{name} /usr/lib/{name}")
    assert team.shell("p", "echo $LD_LIBRARY_PATH $NVIDIA_VISIBLE_DEVICES") == "/opt/own void\n"
    assert team.shell("p", "echo /dev/nvidia*") == "/dev/nvidia-uvm /dev/nvidia1 /dev/nvidiactl\n"
    profile = json.loads(team.shell("p", "cat /etc/nvidia/nvidia-application-profiles-rc.d/*"))
    assert profile["profiles"][0]["settings"] == ["EGLVisibleDGPUDevices", 0b10]


@pytest.mark.parametrize(
    ("release", "works_on", "is_cached", "status"),
    [
        ("575.57.08", None, True, 0),
        ("590.48.01", [535, 580], False, MISMATCH),
        ("590.48.01", [535, 570], True, 0),
    ],
    ids=["older", "newer", "newer-for-other-branches"],
)
def test_an_images_compat_driver_is_used_only_if_it_is_newer_and_suits_the_node(
    team, tmp_path, release, works_on, is_cached, status
):
    image = image_with_compat(tmp_path, release, works_on)
    if not is_cached:
        # As in NVIDIA's own images.
        image.path("/usr/local/cuda").symlink_to(os.path.dirname(COMPAT))
        image.path("/etc/ld.so.cache").touch()
    name = image.load(f"compat-{team.name}", LD_LIBRARY_PATH=CUDA_IMAGES_PATH)
    script = "linked; env -i /usr/bin/linked"
    if not is_cached:
        script += "; ldconfig -X 2>/dev/null; env -i /usr/bin/linked"
    app = container(image=name, command=["sh", "-c", script])
    team.apply(pod("p", "2Gi", containers=[app], restartPolicy="Never"))
    until(lambda: team.phase("p") in ("Succeeded", "Failed"))
    results = [line.split(" [")[0] for line in team.logs("p").splitlines()]
    assert results == [f"cuInit {status}"] * script.count("linked")


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_images_own_preload_list_is_kept_before_the_guard(team, tmp_path, runtime):
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": runtime}}
    team.apply({**kind, "handler": runtime})
    image = Image(tmp_path)
    compile_c(TRACER, image.path("/opt/tracer.so"), "-shared", "-fPIC")
    image.path("/etc/ld.so.preload").write_text("/opt/tracer.so # and no newline")
    app = container(hold="1Gi", image=image.load("traced"))
    team.apply(pod("p", "2Gi", containers=[app], runtimeClassName=runtime))
    assert team.held("p") == (1024, 2048) and "traced" in team.logs("p")
    expected = "/opt/tracer.so\n/.tranche/lib/libtranche_guard.so\n"
    assert team.shell("p", "cat /etc/ld.so.preload") == expected
    assert "libcuda.so.1" in team.shell("p", "ldconfig -p")
    assert "out of memory" in team.run_in("p", "env", "-i", "/usr/bin/gpu-hold", "2Gi").stderr
    assert "Read-only" in team.run_in("p", "sh", "-c", "echo >/etc/ld.so.preload").stderr


def test_links_and_pipes_in_an_image_lead_the_hook_to_nothing_of_the_nodes(
    kubernetes, team, tmp_path
):
    node, outside = Node(kubernetes), "/var/lib/not-in-the-image"
    node.shell(f"mkdir -p {outside} && echo kept >{outside}/cache")
    linked, piped = Image(tmp_path / "linked"), Image(tmp_path / "piped")
    linked.path(outside).mkdir(parents=True)
    linked.path(f"{outside}/cache").touch()
    linked.path("/etc/nvidia").symlink_to(f"../../../../../../../../..{outside}")
    linked.path("/etc/ld.so.cache").symlink_to(f"{outside}/cache")
    os.mkfifo(piped.path("/etc/ld.so.cache"))
    piped.path("/etc/nvidia").write_text("a file")
    for name, image, command in (("linked", linked, "1Mi"), ("piped", piped, None)):
        # The container's own loader would wait for the pipe too, so that one runs a static program.
        fields = {"hold": command} if command else {"command": ["echo", "started"]}
        app = container(image=image.load(name), **fields)
        team.apply(pod(name, "1Gi", node="node1", containers=[app], restartPolicy="Never"))
    assert team.held("linked") == (1, 1024)
    assert "libcuda.so.1" in team.shell("linked", f"cat {outside}/cache | strings")
    until(lambda: team.logs("piped") == "started\n")
    assert node.shell(f"ls {outside}; cat {outside}/cache") == "cache\nkept\n"


def test_a_pod_in_a_user_namespace_of_its_own_is_limited(team, plain):
    apps = [container(image=plain, hold="1Gi"), container("other", hold="512Mi")]
    shared = ours(containers="app,other")
    team.apply(pod("p", "2Gi", containers=apps, hostUsers=False, annotations=shared))
    assert (team.held("p"), team.held("p", "other")) == ((1024, 2048), (512, 2048))
    assert team.shell("p", "cat /proc/self/uid_map").split()[1] != "0"
    assert "libcuda.so.1" in team.shell("p", "ldconfig -p")
    assert "out of memory" in team.run_in("p", "gpu-hold", "1Gi").stderr


def test_a_container_restarts_after_the_specification_and_the_hook_are_deleted(kubernetes, team):
    team.apply(pod("p", "2Gi", node="node1"))
    team.held("p")
    Node(kubernetes).shell(f"rm /var/run/cdi/tranche.dev-gpu.json {STATE}/tranche-cdi-hook")
    team.kubectl("wait", "--for=condition=Ready", "pod/p")
    send_signal(team.get("pod", "p"), "KILL", "app")

    def has_restarted():
        (status,) = team.get("pod", "p")["status"]["containerStatuses"]
        return status["restartCount"] and "running" in status["state"]

    until(has_restarted)
    assert team.held("p") == (1, 2048)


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
