"""Which changes of a share are taken, and what the pod's owner is told."""

from harness.cluster import SIZE, container, pod, quota
from support import until

RESIZED = "tranche.dev/GpuMemoryResized"


def test_a_resize_is_done_when_the_node_says_so(plane, team):
    team.apply(pod("p", "40Gi"))
    team.placed("p")
    uid = team.get("pod", "p")["metadata"]["uid"]
    team.resize("p", "10Gi")
    assert until(lambda: team.condition("p", RESIZED))["reason"] == "Applying"
    plane.restart_operator()
    plane.report("node2", stuckResizes=[{"uid": uid, "revision": 1, "message": "the disk is full"}])
    team.event("p", "which its node has yet to apply: the disk is full")
    assert team.condition("p", RESIZED)["status"] == "False"

    use = {"namespace": team.name, "name": "p", "uid": uid, "revision": 1, "grants": []}
    plane.report("node2", stuckResizes=None, pods=[use])
    until(lambda: team.condition("p", RESIZED)["status"] == "True")


def test_what_is_not_a_resize_is_refused(team):
    two = [container(), container("other", command=["sleep", "999"])]
    team.apply(quota("q", perPod={"max": "100Gi"}), pod("p", "4Gi", containers=two))
    team.apply(pod("waiting", "90Gi"), pod("plain", containers=two[1:]))
    team.placed("p")
    for name, change, why in [
        ("p", f"{SIZE}=4096", "has no unit; write 4096Mi"),
        ("p", f"{SIZE}=101Gi", "allows a pod at most 100Gi"),
        ("p", f"{SIZE}-", "add tranche.dev/gpu-memory"),
        ("p", "gpu-memory.tranche.dev/other=1Gi", "not added or removed"),
        ("plain", f"{SIZE}=1Gi", "not added or removed"),
        ("waiting", f"{SIZE}=4Gi", "cannot be given less than it began with"),
    ]:
        done = team.kubectl("annotate", "--overwrite", "pod", name, change, check=False)
        assert why in done.stderr
