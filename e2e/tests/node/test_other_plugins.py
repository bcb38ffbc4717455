"""Choosing the cards to share, beside another device plugin on the same node."""

import contextlib
import time

import pytest

from harness.cluster import cluster, container, placement, pod, running_on, settings, settle
from support import BUILT, CHART, GIB, until

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


def status(team):
    return team.get("gpunode", "node1")["status"]


def shared(team):
    return [card["uuid"] for card in status(team).get("cards", [])]


def whole_cards(team):
    return team.get("node", "node1")["status"]["allocatable"].get("nvidia.com/gpu", "0")


def taints(team):
    return [taint["key"] for taint in team.get("node", "node1")["spec"].get("taints", [])]


def whole_card_pod(name):
    report = ["sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES; exec sleep 999"]
    app = container(command=report, resources={"limits": {"nvidia.com/gpu": 1}})
    return pod(name, containers=[app])


@pytest.fixture
def cards(team):
    """Those of node1, which are all shared again afterwards."""
    both = shared(team)
    yield both
    team.kubectl("delete", "pods", "--all")
    team.kubectl("annotate", "node", "node1", "tranche.dev/cards-", "tranche.dev/reserve-")
    team.kubectl("label", "--overwrite", "node", "node1", f"{PLUGIN}=false")
    cluster("on", "node1", "rm", "-f", "/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
    until(lambda: shared(team) == both and not taints(team) and whole_cards(team) == "0")
    team.kubectl("label", "node", "node1", f"{PLUGIN}-")
    until(lambda: team.get("node", "node1")["status"]["allocatable"]["tranche.dev/slices"] == "192")


@contextlib.contextmanager
def other_plugin(team, *ids):
    with running_on("node1", BUILT / "whole-cards", *ids):
        until(lambda: whole_cards(team) == str(len(ids)))
        yield


@pytest.mark.slow
def test_a_card_that_another_plugin_has_is_not_shared(kubernetes, team, cards):
    with other_plugin(team, cards[0]):
        until(lambda: shared(team) == cards[1:])
        ready, exclusive = status(team)["conditions"]
        assert (ready["status"], exclusive["status"]) == ("True", "False")
        assert "GPU 0 is also given out as nvidia.com/gpu" in exclusive["message"]
        assert f"node1 {PLUGIN}=false" in exclusive["message"]
        chart = CHART
        notes = cluster("helm", "upgrade", "tranche", chart, "-n", kubernetes.name).stdout
        assert "Another device plugin hands out cards on: node1\n" in notes

        team.apply(whole_card_pod("whole"), *(pod(name, "14Gi", node="node1") for name in "ab"))
        assert until(lambda: team.logs("whole")).strip() == cards[0]
        assert team.held("a") and placement(team.get("pod", "a"))["app"][0] == cards[1]
        team.event("b", "the most free on one card is 10Gi")

    # The plugin has gone and its pod has not, which a new agent must find out too.
    kubernetes.kubectl("rollout", "restart", "daemonset/tranche-node")
    settle(kubernetes)
    team.kubectl("label", "node", "node1", f"{PLUGIN}=false")
    time.sleep(3)
    assert shared(team) == cards[1:]
    # Without the label, the plugin may only be restarting.
    team.kubectl("label", "node", "node1", f"{PLUGIN}-")
    team.kubectl("delete", "pod", "whole")
    time.sleep(3)
    assert shared(team) == cards[1:]
    team.kubectl("label", "node", "node1", f"{PLUGIN}=false")
    assert team.held("b") and status(team)["conditions"][1]["status"] == "True"


def test_a_card_with_shares_is_kept_from_a_plugin_that_comes_later(team, cards):
    team.apply(pod("sharer", "4Gi", node="node1"))
    team.held("sharer")
    with other_plugin(team, *(f"{card}::0" for card in cards)):
        until(lambda: taints(team) == ["tranche.dev/contested"])
        assert status(team)["conditions"][0]["reason"] == "CardsContested"
        team.apply(whole_card_pod("whole"))
        team.event("whole", "untolerated taint")
        team.resize("sharer", "2Gi")
        team.limit_says("sharer", "limited to 2Gi")
        team.kubectl("delete", "pod", "sharer")
        until(lambda: team.logs("whole"))


@pytest.mark.slow
def test_the_administrator_chooses_cards_and_reserves(kubernetes, team, cards):
    def annotate(**values):
        pairs = (f"tranche.dev/{key}={value}" for key, value in values.items())
        team.kubectl("annotate", "--overwrite", "node", "node1", *pairs)

    def sizes():
        return [card["capacityBytes"] // GIB for card in status(team).get("cards", [])]

    with settings(kubernetes, "node.cards={0}"):
        settle(kubernetes)
        assert shared(team) == cards[:1] and status(team)["withheld"][0]["reason"] == "NotChosen"
        with other_plugin(team, cards[1]):
            assert status(team)["conditions"][1]["status"] == "True"
        annotate(cards="all", reserve=f"1 gi, {cards[1]}=25%")
        until(lambda: sizes() == [23, 18])
        team.apply(pod("p", "100%", node="node1", annotations={"tranche.dev/gpu-uuids": cards[1]}))
        assert team.held("p") == (1, 18 * 1024)
        annotate(cards="0, 7")
        until(lambda: 'has no card "7"' in status(team)["conditions"][0]["message"])
        annotate(cards="all")
