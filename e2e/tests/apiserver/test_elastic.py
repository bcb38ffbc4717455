"""Admitting, placing, resizing and evicting elastic pods. The tests play the agent's part."""

import json

from harness.cluster import LIMIT, PARK_AFTER, PARKED, SIZE, container, elastic, pod, quota, wrapped
from support import GIB, until


def stored_placement(team, name):
    annotations = team.get("pod", name)["metadata"]["annotations"]
    return json.loads(annotations["tranche.dev/placement"])


def waits(team, name, why):
    until(lambda: why in (team.condition(name, "PodScheduled") or {}).get("message", ""))


def test_a_pod_that_books_nothing_takes_one_slice_and_has_its_limit_in_its_placement(team):
    team.apply(elastic("p", "0", "50%", "10m", node="node2"), pod("fixed", "1Gi"))
    team.placed("p")
    team.placed("fixed")
    placement = stored_placement(team, "p")
    (pool,) = placement["pools"]
    (card,) = pool["cards"]
    assert (placement["version"], pool["parkAfterSeconds"]) == (2, 600)
    assert (card["share"], card["booked"], card["limit"]) == (0, 0, 40 * GIB)
    assert stored_placement(team, "fixed")["version"] == 1
    (app,) = team.get("pod", "p")["spec"]["containers"]
    assert app["resources"]["limits"] == {"tranche.dev/slices": "1"}
    assert team.pods("-l", "tranche.dev/elastic").keys() == {"p"}


def test_a_pod_waits_for_an_agent_that_serves_it_and_for_a_card_that_is_not_crowded(plane, team):
    plane.report("node2", elasticMemory=None)
    with plane.settings("elastic.maxOversubscription=2"):
        team.apply(elastic("a", "0", "60Gi"))
        waits(team, "a", "NoElasticNode")
        plane.report("node2", elasticMemory=True)
        team.placed("a")
        team.apply(elastic("b", "0", "60Gi"))
        team.placed("b")
        team.apply(elastic("c", "0", "60Gi"))
        waits(team, "c", "over 2 times its capacity")
        team.kubectl("delete", "pod", "a")
        team.placed("c")


def test_a_quota_caps_each_limit_until_it_bounds_their_sum(team):
    team.apply(quota("q", "16Gi", perPod={"max": "30Gi"}))
    team.quota_shows("q", booked="0")
    assert "have the quota given an elasticLimit" in team.refusal(elastic("p", "0", "40Gi"))
    team.apply(elastic("a", "1Gi", "20Gi"))
    waits(team, "a", 'quota "q" allows a pod at most 16Gi')
    team.apply(quota("q", "16Gi", elasticLimit="25%"))
    team.quota_shows("q", booked="1Gi", elasticLimit="32Gi", elasticTotal="20Gi")
    team.apply(elastic("b", "1Gi", "20Gi"))
    waits(team, "b", "elasticLimit left (12Gi of 32Gi)")
    team.kubectl("annotate", "--overwrite", "pod", "a", f"{LIMIT}=12Gi")
    team.placed("b")
    team.quota_shows("q", booked="2Gi", elasticTotal="32Gi")


def test_only_the_sizes_of_a_pod_can_change(team):
    team.apply(elastic("p", "1Gi", "8Gi", "1m"), pod("fixed", "1Gi"))
    team.placed("p")
    for name, changes, why in [
        ("p", [f"{LIMIT}=512Mi"], "less than the share of 1Gi"),
        ("p", [f"{SIZE}=9Gi"], "write 9Gi or more"),
        ("p", [f"{LIMIT}-", f"{PARK_AFTER}-"], "not added or removed"),
        ("p", [f"{PARK_AFTER}=5m"], "cannot be changed once the pod exists"),
        ("fixed", [f"{LIMIT}=8Gi"], "not added or removed"),
    ]:
        done = team.kubectl("annotate", "--overwrite", "pod", name, *changes, check=False)
        assert why in done.stderr
    team.kubectl("annotate", "--overwrite", "pod", "p", f"{SIZE}=9Gi", f"{LIMIT}=12Gi")
    until(lambda: stored_placement(team, "p")["revision"] == 1)
    (card,) = stored_placement(team, "p")["pools"][0]["cards"]
    assert (card["share"], card["booked"], card["limit"]) == (9 * GIB, 9 * GIB, 12 * GIB)


def test_what_would_spoil_parking_draws_a_warning(team):
    def warnings(memory, failures, preallocate):
        app = container(
            resources={"limits": {"memory": memory}},
            livenessProbe={"exec": {"command": ["true"]}, "failureThreshold": failures},
            env=[{"name": "XLA_PYTHON_CLIENT_PREALLOCATE", "value": preallocate}],
        )
        server = wrapped("Deployment", elastic("p", "0", "8Gi", containers=[app]))
        return team.apply(server, dry_run=True).stderr

    said = warnings("4Gi", 3, "true")
    assert "cannot hold 8Gi of parked GPU memory" in said and "raise that limit to 12Gi" in said
    assert "gives up after 21s" in said and "JAX takes most of the limit" in said
    assert warnings("12Gi", 7, "false") == ""


def test_kais_request_and_limit_are_read_and_resize_the_pod(plane, team):
    def with_limit(limit):
        sizes = {"request": "1Gi", "limit": limit}
        theirs = {f"nvidia.com/container.app.gpu-memory.{key}": sizes[key] for key in sizes}
        return pod("p", annotations=theirs)

    with plane.settings("peers.kai=true"):
        team.apply(with_limit("8Gi"))
        team.placed("p")
        team.apply(with_limit("10Gi"))
        until(lambda: stored_placement(team, "p")["pools"][0]["limit"] == "10Gi")


def test_a_pod_with_no_room_to_wake_is_evicted_only_if_it_will_be_replaced(plane, team):
    def report(name, reason):
        status = {"conditions": [{"type": PARKED, "status": "True", "reason": reason}]}
        patch = json.dumps({"status": status})
        team.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)

    with plane.settings("elastic.evictWithNoRoomAfter=2s"):
        stores = [wrapped("StatefulSet", elastic(name, "0", "8Gi")) for name in ("stuck", "idle")]
        team.apply(*stores, elastic("bare", "0", "8Gi"))
        until(lambda: len(team.staying()) == 3)
        uid = team.get("pod", "idle-0")["metadata"]["uid"]
        for name, reason in {"idle-0": "Parked", "stuck-0": "NoRoom", "bare": "NoRoom"}.items():
            report(name, reason)
        team.event("stuck-0", "evicted because it is parked and its GPU has no room")
        team.event("bare", "belongs to no Deployment or StatefulSet")
        assert {"bare", "idle-0"} <= team.staying()
        assert team.get("pod", "idle-0")["metadata"]["uid"] == uid
