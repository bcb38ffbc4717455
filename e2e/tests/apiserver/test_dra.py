"""`delivery: dra`, as far as placement."""

import json
import time

from harness.cluster import SIZE, container, ours, pod, quota, wrapped
from harness.plane import add_slots
from support import until


def test_pods_get_claims_in_place_of_slices_and_are_placed_by_their_shares(plane, team):
    network = {"name": "net", "resourceClaimTemplateName": "network"}
    app = container(resources={"claims": [{"name": "net"}]})
    with plane.settings("delivery=dra"):
        for node in ("node1", "node2"):
            add_slots(plane, node)
        job = wrapped("Job", pod("train", "20Gi"))
        job["spec"]["parallelism"] = 3
        team.apply(quota("q", "40Gi"), job)
        team.quota_shows("q", booked="40Gi", waitingPods=1)

        team.apply(manifest := pod("own", "1Gi", containers=[app], resourceClaims=[network]))
        team.apply(manifest)
        spec = team.get("pod", "own")["spec"]
        slices = {"tranche.dev/claimed-slices": "4"}
        claims = [{"name": "net"}, {"name": "tranche-0"}]
        assert spec["containers"][0]["resources"] == {
            "claims": claims,
            "limits": slices,
            "requests": slices,
        }
        assert spec["containers"][0]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    plane.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices")

    # A manifest that was copied from such a pod gets what a new pod would.
    team.apply(
        {**manifest, "metadata": {"name": "copy", "annotations": {SIZE: "1Gi"}}, "spec": spec}
    )
    copy = team.get("pod", "copy")["spec"]
    assert copy["resourceClaims"] == [network]
    assert copy["containers"][0]["resources"]["limits"] == {"tranche.dev/slices": "4"}


def test_a_pod_whose_status_has_lost_one_of_its_claims_gets_both_back(plane, team):
    """Kubernetes 1.34 would swap the two for ever."""

    def named():
        return team.get("pod", "p")["status"].get("resourceClaimStatuses", [])

    with plane.settings("delivery=dra"):
        both = {"annotations": ours(containers="a,b"), "containers": [*map(container, "ab")]}
        team.apply(pod("p", "1Gi", **both))
        first, _ = until(lambda: len(found := named()) == 2 and found)
        partial = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
        partial["status"] = {"resourceClaimStatuses": [first]}
        flags = ["--server-side", "--subresource=status", "--field-manager=ResourceClaimController"]
        team.kubectl("apply", *flags, "-f", "-", stdin=json.dumps(partial))
        until(lambda: len(named()) == 2, 10)
        time.sleep(1.5)
        assert len(named()) == 2
