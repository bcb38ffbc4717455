"""What admission has decided, as a running container sees it."""

import json

from harness.cluster import IMAGE, container, pod, quota
from support import GIB, until

VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def test_each_kind_of_size_reaches_the_container(team):
    expected = {"4 gi": 4 * GIB, "4GB": 4 * 10**9, "0.25": 6 * GIB}
    team.apply(*(pod(f"p{i}", share, node="node1") for i, share in enumerate(expected)))
    for i, limit in enumerate(expected.values()):
        assert team.held(f"p{i}")[1] == limit >> 20


def test_a_container_that_asks_for_every_card_has_its_own_alone(team):
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}}
    reference = {"configMapKeyRef": {"name": "settings", "key": VISIBLE}}
    ways = {
        "value": container(env=[{"name": VISIBLE, "value": "all"}]),
        "reference": container(env=[{"name": VISIBLE, "valueFrom": reference}]),
        "imported": container(envFrom=[{"configMapRef": {"name": "settings"}}]),
    }
    pods = (pod(name, "4Gi", node="node1", containers=[app]) for name, app in ways.items())
    team.apply({**settings, "data": {VISIBLE: "all"}}, *pods)
    for name in ways:
        assert team.held(name) == (1, 4096)
        assert team.run_in(name, "sh", "-c", f"echo ${VISIBLE}").stdout == "void\n"

    flags = [f"--image={IMAGE}", "--profile=general", f"--env={VISIBLE}=all", "-c", "debugger"]
    team.kubectl("debug", "value", *flags, "--", "sh", "-c", f"echo ${VISIBLE}")
    assert until(lambda: team.logs("value", "debugger")) == "void\n"


def test_a_pod_that_someone_else_binds_does_not_start(team):
    team.apply(quota("none", 0))
    until(lambda: "status" in team.get("gmq", "none"))
    team.apply(pod("p", "1Gi"))
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "p"}}
    team.kubectl("create", "-f", "-", stdin=json.dumps({**binding, "target": {"name": "node1"}}))
    team.event("p", "not placed by Tranche's scheduler")
    assert team.phase("p") == "Pending"
