"""What a container gets, and what it cannot get round."""

import pytest

from harness.cluster import IMAGE, cluster, container, operator_settings, pod, python_pod
from support import TRANCHE, until

OUT_OF_MEMORY = "command terminated with exit code 3"


def test_a_pod_that_asks_for_too_much_fails_alone(team):
    team.apply(pod("good", "4Gi", "3Gi"), pod("greedy", "4Gi", "5Gi", restartPolicy="Never"))
    until(lambda: team.phase("greedy") == "Failed")
    ended = team.get("pod", "greedy")["status"]["containerStatuses"][0]["state"]["terminated"]
    assert ended["exitCode"] == 3 and "of the 4096 MiB limit are in use" in team.logs("greedy")
    assert team.held("good") == (3072, 4096)


def test_a_restricted_pod_is_limited_under_exec_and_an_empty_environment(team):
    team.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=restricted")
    restricted = {
        "runAsUser": 1024,
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    team.apply(pod("p", "4Gi", containers=[container(hold="3Gi", securityContext=restricted)]))
    assert team.held("p") == (3072, 4096)
    for prefix in [[], ["env", "-i"], ["env", "LD_PRELOAD=libc.so.6", "CUDA_VISIBLE_DEVICES=0"]]:
        assert OUT_OF_MEMORY in team.run_in("p", *prefix, "/usr/bin/gpu-hold", "1Gi").stderr
        fits = team.run_in("p", "timeout", "2", *prefix, "/usr/bin/gpu-hold", "512Mi")
        assert fits.stdout == "held 512 of 4096\n"


ALLOCATING = """
import subprocess, sys
installed = "tranche._install" in sys.modules
import support, tranche
tranche.empty(1500 << 20)
subprocess.run([sys.executable, "-c", "import tranche; tranche.empty(1500 << 20)"], check=True)
print(installed, tranche.stats().devices[0].limit >> 20)
"""


def outputs(team, *pods):
    team.apply(*pods)
    names = [each["metadata"]["name"] for each in pods]
    until(lambda: all(team.phase(name) in ("Succeeded", "Failed") for name in names))
    return [team.logs(name).strip() for name in names]


def test_every_pod_has_the_package_and_can_choose_the_shared_allocator(team):
    pods = python_pod("plain", ALLOCATING), python_pod("shared", ALLOCATING, allocator="Shared ")
    assert outputs(team, *pods) == ["False 2048", "True 2048"]
    assert "write shared or native" in team.refusal(python_pod("p", ALLOCATING, allocator="true"))


@pytest.mark.slow
def test_the_chart_can_make_the_shared_allocator_the_default(kubernetes, team):
    pods = python_pod("default", ALLOCATING), python_pod("native", ALLOCATING, allocator="native")
    with operator_settings(kubernetes, "pods.allocator=shared"):
        assert outputs(team, *pods) == ["True 2048", "False 2048"]


def test_tranche_run_in_a_pod_can_only_lower_the_limit(team):
    app = container(hold="2Gi", volumeMounts=[{"name": "t", "mountPath": "/usr/bin/tranche"}])
    volumes = [{"name": "t", "hostPath": {"path": str(TRANCHE)}}]
    team.apply(pod("p", "4Gi", containers=[app], volumes=volumes))
    team.held("p")

    def inner(share, size):
        done = team.run_in("p", "tranche", "run", "-m", share, "timeout", "2", "gpu-hold", size)
        return done.stdout + done.stderr

    assert "held 512 of 1024" in inner("25%", "512Mi")
    assert "of the 1024 MiB limit" in inner("25%", "1Gi")
    assert "of the 4096 MiB limit" in inner("100%", "2Gi")
    assert "more than the card has" in inner("5Gi", "1Mi")


def test_root_cannot_change_its_limit_or_guard(team):
    team.apply(pod("p", "1Gi"))
    team.held("p")
    files = ["/etc/ld.so.preload", "/.tranche/pool/limit", "/.tranche/lib/libtranche_guard.so"]
    files += ["/etc/ld-nix.so.preload"]
    for path in files:
        assert "Read-only" in team.run_in("p", "sh", "-c", f"echo >>{path}").stderr
        assert team.run_in("p", "rm", "-f", path).returncode != 0


def test_containers_share_a_pool_or_have_their_own_or_none(team):
    annotations = {"tranche.dev/containers": "app,peer", "gpu-memory.tranche.dev/own": "2Gi"}
    nothing = container("none", command=["sh", "-c", "ls /dev /.tranche; env; exec sleep 999"])
    slices = container("slices", resources={"limits": {"tranche.dev/slices": "5"}})
    user = {"securityContext": {"runAsUser": 7}}
    containers = [container(hold="1Gi"), container("peer", "2Gi", **user), container("own", "1Gi")]
    team.apply(pod("p", "4Gi", annotations=annotations, containers=[*containers, slices, nothing]))
    held = [team.held("p", name) for name in ("app", "peer", "own", "slices")]
    assert held == [(1024, 4096), (2048, 4096), (1024, 2048), (1, 1280)]
    assert OUT_OF_MEMORY in team.run_in("p", "gpu-hold", "1Gi").stderr
    seen = until(lambda: team.logs("p", "none"))
    assert "NVIDIA_VISIBLE_DEVICES=void" in seen and "nvidia" not in seen and "pool" not in seen


def test_a_restarted_container_gets_its_whole_share_again(team):
    team.apply(pod("p", "4Gi", "3Gi"))
    team.held("p")
    team.run_in("p", "kill", "1")
    until(lambda: team.get("pod", "p")["status"]["containerStatuses"][0]["restartCount"] == 1)
    assert team.held("p") == (3072, 4096)


def test_a_deleted_pod_leaves_nothing_on_its_node(team):
    team.apply(pod("p", "1Gi", node="node1"))
    team.held("p")
    uid = team.get("pod", "p")["metadata"]["uid"]

    def pools():
        return cluster("on", "node1", "ls", "/var/lib/tranche/pods").stdout

    assert uid in pools()
    team.kubectl("delete", "pod", "p")
    until(lambda: uid not in pools())


def test_kubectl_debug_can_look_at_a_pods_processes_or_copy_it_with_its_share(team):
    team.apply(pod("p", "2Gi", "1Gi"))
    team.held("p")
    debug = ["debug", "p", "--profile=general"]
    look = ["sh", "-c", "cat /proc/1/root/.tranche/pool/limit; ls /dev/nvidia*"]
    team.kubectl(*debug, "--target=app", "--container=look", f"--image={IMAGE}", "--", *look)
    said = until(lambda: "No such file" in (logs := team.logs("p", "look")) and logs)
    assert f" {2 << 30}\n" in said

    copy = ["--copy-to=copy", "--keep-annotations", "--container=app"]
    team.kubectl(*debug, *copy, "--", "gpu-hold", "1536Mi")
    assert team.held("copy") == (1536, 2048)
