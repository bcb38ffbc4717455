"""Quotas across namespaces, weights, and what a team's own users see."""

import json
import re
import time

from harness.cluster import OURS, labelled, pod, quota, team_quota, wrapped
from support import GIB, until


def run(namespace, *pods):
    for each in pods:
        namespace.apply(each)
        namespace.placed(each["metadata"]["name"])


def applied(namespace):
    """The status of each quota that is shown in a namespace."""
    found = namespace.api.read(f"{OURS}/namespaces/{namespace.name}/appliedgpumemoryquotas")
    return {each["metadata"]["name"]: each.get("status", {}) for each in found["items"]}


def test_a_team_has_one_budget_which_follows_its_namespaces(plane, new_team):
    dev, prod, other = new_team(), new_team(), new_team()
    dev.join("vision")
    prod.join("vision")
    dev.apply(team_quota("vision", "25%", perPod={"default": "12Gi"}))
    dev.quota_shows("vision", "cgmq", limit="32Gi", namespaces=2)
    run(prod, pod("p", "20Gi"))
    run(dev, pod("first", "default"))
    run(other, pod("p", "10Gi"))
    dev.apply(pod("second", "4Gi"))
    dev.event("second", 'cluster quota "vision" has none left (limit: 32Gi, booked: 32Gi)')
    assert "cluster quota" in prod.resize("p", "21Gi").stderr + prod.why("p", "vision")
    prod.resize("p", "20Gi")

    other.join("vision")
    plane.restart_operator()
    status = dev.quota_shows("vision", "cgmq", booked="42Gi", namespaces=3, waitingPods=1)
    assert status["conditions"][0]["reason"] == "OverLimit"
    until(lambda: applied(other).get("vision", {}).get("booked") == "42Gi")
    prod.join(None)
    dev.placed("second")
    dev.quota_shows("vision", "cgmq", booked="26Gi", namespaces=2)
    until(lambda: applied(prod) == {})
    assert [each.staying() for each in (prod, other)] == [{"p"}, {"p"}]

    dev.kubectl("delete", "agmq", "vision")
    until(lambda: "vision" in applied(dev))
    dev.kubectl("delete", "cgmq", "vision")
    until(lambda: applied(dev) == applied(other) == {})


def test_parallel_jobs_in_new_namespaces_never_pass_the_teams_limit(team, new_team):
    team.apply(team_quota("vision", "20Gi"))
    namespaces = [new_team() for _ in range(4)]
    for namespace in namespaces:
        namespace.join("vision")
    team.quota_shows("vision", "cgmq", namespaces=4)
    job = wrapped("Job", pod("train", "3Gi"))
    job["spec"]["parallelism"] = 5
    for namespace in namespaces:
        namespace.api.call("POST", f"/apis/batch/v1/namespaces/{namespace.name}/jobs", job)
    team.quota_shows("vision", "cgmq", booked="18Gi", waitingPods=14)
    assert sum(len(namespace.staying()) for namespace in namespaces) == 6


def test_a_guarantee_is_reclaimed_from_another_team_and_then_within_the_team(new_team):
    dev, prod, rival = new_team(), new_team(), new_team()
    here = {"node": "node2"}
    for namespace, name in ((dev, "vision"), (prod, "vision"), (rival, "speech")):
        namespace.join(name)
    dev.apply(team_quota("vision", guaranteed="40Gi"), team_quota("speech", guaranteed="40Gi"))
    prod.apply(quota("own", guaranteed="20Gi"))
    run(rival, *(pod(name, "20Gi", **here) for name in "abcd"))
    run(dev, pod("a", "20Gi", **here), pod("b", "20Gi", **here))
    rival.quota_shows("speech", "cgmq", booked="40Gi", borrowed="0")
    run(prod, pod("server", "20Gi", **here))
    assert (len(dev.staying()), len(rival.staying())) == (1, 2)
    # Neither team's events name the other's pods.
    assert dev.name not in json.dumps(rival.get("events"))


def test_waiting_teams_get_memory_by_weight(team, rival):
    team.join("modest")
    rival.join("greedy")
    team.apply(team_quota("modest", weight=3), team_quota("greedy", weight=1))
    for namespace, name, replicas in ((rival, "greedy", 60), (team, "modest", 8)):
        deployment = wrapped("Deployment", pod("work", "10Gi", node="node2"))
        deployment["spec"]["replicas"] = replicas
        namespace.apply(deployment)
        waiting = replicas - 8 * (namespace is rival)
        namespace.quota_shows(name, "cgmq", waitingPods=waiting)
    # Nobody is evicted for a weight.
    first = rival.staying()
    assert len(first) == 8
    for name in first:
        rival.api.call("DELETE", f"{rival.path}/pods/{name}")
        until(lambda gone=name: gone not in rival.pods())
        until(lambda: len(team.staying()) + len(rival.staying()) == 8, 20)
    assert (len(team.staying()), len(rival.staying())) == (6, 2)


def test_a_guarantee_overrides_a_disruption_budget_after_the_stated_time(team, rival):
    run(rival, labelled(pod("borrower", "80Gi"), safe="yes"))
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"safe": "yes"}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    rival.apply({**kind, "metadata": {"name": "b"}, "spec": spec})
    until(lambda: rival.get("pdb", "b")["status"].get("expectedPods") == 1)
    team.join("vision")
    team.apply(team_quota("vision", guaranteed="60Gi", overrideDisruptionBudgetsAfter="6s"))
    team.quota_shows("vision", "cgmq", namespaces=1)
    began = time.monotonic()
    run(team, pod("owner", "60Gi"))
    assert time.monotonic() - began > 5
    rival.event("borrower", "despite its disruption budget")


def test_the_default_quota_is_for_namespaces_with_no_other(plane, new_team):
    plain, own, member = new_team(), new_team(), new_team()
    own.apply(quota("q", "40Gi"))
    member.join("vision")
    member.apply(team_quota("vision", "40Gi"))
    with plane.settings("defaultQuota.limit=8Gi", "defaultQuota.perPod.default=2Gi"):
        for namespace in (plain, own, member):
            namespace.apply(pod("large", "10Gi"))
        assert own.placed("large") == member.placed("large") == 10240
        plain.event("large", "the default quota has only 8Gi left")
        run(plain, pod("small", "default"))
        until(lambda: applied(plain).get("tranche-default", {}).get("booked") == "2Gi")
        assert "add it to a team" in plain.why("large", "never allows")

        # The operator may hear of this pod before its namespace.
        new = new_team()
        new.api.call("POST", f"{new.path}/pods", pod("large", "10Gi"))
        new.event("large", "the default quota")
        plain.apply(quota("q", "20Gi"))
        plain.placed("large")
        until(lambda: applied(plain) == {})


def test_a_quota_that_cannot_work_is_refused_or_warned_of(team, rival):
    nameless = team_quota("vision", "1Gi")
    del nameless["spec"]["namespaceSelector"]
    assert 'required field "namespaceSelector"' in team.refusal(nameless)
    for spec, why in [
        ({}, "set at least one of"),
        ({"limit": "1Gi", "guaranteed": "2Gi"}, "guaranteed is more than limit"),
        ({"weight": 0}, "spec.weight"),
        ({"limit": "1Gi", "overrideDisruptionBudgetsAfter": "1m"}, "set guaranteed too"),
        ({"guaranteed": "1Gi", "overrideDisruptionBudgetsAfter": "soon"}, "not a length of time"),
    ]:
        assert why in team.refusal(team_quota("vision", **spec))

    def warns(manifest, text):
        until(lambda: text in (said := team.apply(manifest, dry_run=True).stderr) or print(said))

    warns(team_quota("vision", "1Gi"), "no namespace matches")
    team.join("vision")
    rival.join("vision")
    warns(team_quota("vision", guaranteed="1Ti"), "guaranteed")
    warns(team_quota("vision", weight=2, gpuSelector={"models": ["24GB"]}), "has no effect")
    rival.apply(team_quota("vision", guaranteed="30Gi"), quota("q", guaranteed="20Gi"))
    warns(quota("q", guaranteed="20Gi"), "sum to 40Gi, which is more than the guarantee")
    warns(quota("q", weight=2), "the namespace is in a team")
    assert team.apply(quota("q", guaranteed="10Gi"), dry_run=True).stderr == ""


def test_a_viewer_sees_the_teams_quota_and_the_room_but_no_other_team(team, rival):
    team.join("vision")
    rival.join("speech")
    team.apply(team_quota("vision", "60Gi"), team_quota("speech", "100Gi"))
    run(rival, pod("secret", "50Gi"))
    run(team, pod("mine", "20Gi", node="node1"))
    team.apply(pod("late", "35Gi"))
    viewer = team.viewer()

    def look():
        view = json.loads(team.tranche("top", "-ojson", *viewer).stdout)
        booked = [(each["name"], each["bookedBytes"]) for each in view["quotas"]]
        return booked, view["largestShareBytes"]

    until(lambda: (seen := look()) == ([("vision", 20 * GIB)], 30 * GIB) or print(seen))
    team.event("late", "InsufficientGpuMemory")
    shown = team.tranche("top", *viewer).stdout + team.tranche("why", "late", *viewer).stdout
    shown += team.kubectl("get", "gmq,agmq,gpuavailabilities", "-oyaml", *viewer).stdout
    assert re.search(r"largest share.*30Gi", shown)
    assert not re.search(f"secret|speech|{rival.name}", shown)
    assert "forbidden" in team.kubectl("get", "cgmq", *viewer, check=False).stderr
