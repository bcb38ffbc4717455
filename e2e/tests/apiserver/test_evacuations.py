"""Pods that must leave a node whose driver is being upgraded, or a card that has failed."""

from harness.api import counters
from harness.cluster import labelled, pod, wrapped
from harness.plane import card_uuid
from support import until

SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {}}]}


def budget(app):
    spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": app}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    return {**kind, "metadata": {"name": app}, "spec": spec}


def named(team, prefix):
    (name,) = (each for each in team.staying() if each.startswith(prefix))
    return name


def upgrade_driver(team):
    team.apply(
        pod("bare", "1Gi", node="node1"),
        wrapped("Deployment", pod("data", "1Gi", node="node1", **SCRATCH)),
        wrapped("Deployment", pod("server", "1Gi", node="node1")),
        pod("elsewhere", "1Gi", node="node2"),
    )
    until(lambda: len(team.staying()) == 4)
    names = named(team, "data"), named(team, "server")
    state = "nvidia.com/gpu-driver-upgrade-state=pod-deletion-required"
    team.kubectl("label", "node", "node1", state)
    team.kubectl("cordon", "node1")
    return names


def test_a_driver_upgrade_destroys_no_bare_pod_and_no_data(team):
    data, server = upgrade_driver(team)
    team.event(server, "evicted because its node's GPU driver is being upgraded")
    assert "driverUpgrade.force=true" in team.event("bare", "The upgrade waits")
    assert "driverUpgrade.deleteEmptyDir=true" in team.event(data, "The upgrade waits")
    assert team.staying() == {"bare", data, "elsewhere"}


def test_a_driver_upgrade_evicts_bare_pods_and_data_if_the_chart_allows_it(plane, team):
    allowed = (f"operator.driverUpgrade.{each}=true" for each in ("force", "deleteEmptyDir"))
    with plane.settings(*allowed):
        upgrade_driver(team)
        until(lambda: team.staying() == {"elsewhere"})


def test_servers_leave_a_failed_card_within_their_budgets(plane, team):
    servers = wrapped("Deployment", pod("server", "2Gi"))
    servers["spec"]["replicas"] = 2
    with plane.settings("operator.evictFromFailedCardAfter=2s"):
        team.kubectl("cordon", "node1")
        team.apply(
            servers,
            budget("server"),
            wrapped("StatefulSet", pod("store", "2Gi")),
            wrapped("Job", pod("job", "2Gi")),
            labelled(pod("bare", "2Gi"), app="other"),
        )
        until(lambda: len(team.staying()) == 5)
        job = named(team, "job")
        failed = {"uuid": card_uuid("node2", 0), "reason": "Unhealthy", "message": "XID 79"}
        plane.report("node2", cards=[], withheld=[failed])

        # Their replacements have nowhere to go, so the budget keeps one.
        until(lambda: len(team.staying()) == 3)
        team.event(named(team, "server"), "disruption budget")
        for name in ("bare", job):
            team.event(name, "belongs to no Deployment or StatefulSet")
        team.event("store-0", "evicted because its GPU has failed")

        team.kubectl("uncordon", "node1")
        until(lambda: len(team.pods("--field-selector", "spec.nodeName=node1")) == 3)
        assert team.pods("--field-selector", "spec.nodeName=node2").keys() == {"bare", job}
        evictions = counters(plane.metrics(), "tranche_evictions_total")
        assert ({"cause": "GpuFailedEviction"}, 3) in evictions
