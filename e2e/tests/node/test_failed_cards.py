"""Cards that fail, vanish or turn to MIG."""

import pytest

from harness.api import counters
from harness.cluster import placement, pod, scrape
from harness.node import Node


@pytest.fixture
def node(kubernetes):
    yield (node := Node(kubernetes))
    node.tell_nvml()
    node.shows()


@pytest.mark.slow
def test_a_fatal_error_withdraws_its_card_alone_until_it_is_reset(kubernetes, node, team):
    team.apply(node.pod_on_card("victim", 0), node.pod_on_card("bystander", 1))
    team.held("victim"), team.held("bystander")
    harmless = [f"{card} xid {xid}" for card in (0, 1) for xid in (13, 31, 43, 45)]
    node.tell_nvml(*harmless, "0 xid 79", "0 reset")
    assert (
        node.shows(withheld=[(0, "Unhealthy")])["withheld"][0]["message"]
        == "GPU 0 had the fatal error XID 79"
    )
    team.event("victim", "the pod's card has been withdrawn")
    team.why("victim", "is on a card that has failed")
    metrics = scrape(kubernetes)
    assert len(counters(metrics, "tranche_card_xid_errors_total")) == 9
    assert counters(metrics, "tranche_card_withheld") == [
        ({"node": "node1", "card": node.cards[0], "reason": "Unhealthy"}, 1)
    ]
    assert (
        "FAIL  card       node1: GPU 0 had"
        in team.tranche("doctor", "--no-pod", check=False).stdout
    )

    team.apply(pod("fits", "4Gi", node="node1"))
    assert team.held("fits") and placement(team.get("pod", "fits"))["app"][0] == node.cards[1]
    team.apply(pod("waits", "4Gi", node="node1"))
    team.event("waits", "the most free on one card is 0")
    node.replace_agent()
    assert "XID 79" in node.shows(withheld=[(0, "Unhealthy")])["withheld"][0]["message"]
    node.tell_nvml()
    team.held("waits")
    assert {each["status"]["phase"] for each in team.pods().values()} <= {"Running", "Pending"}


@pytest.mark.slow
def test_a_card_that_vanishes_or_turns_to_mig_is_withdrawn_and_returns(node, team):
    team.apply(node.pod_on_card("victim", 0))
    team.held("victim")
    for fault, reason in (("mig", "Mig"), ("lost", "Lost")):
        node.tell_nvml(f"0 {fault}")
        node.shows(withheld=[(0, reason)])
        node.replace_agent()
        node.shows(withheld=[(0, reason)])
        # The pod on the missing card takes none of the other's room.
        team.apply(pod("whole", "100%", node="node1"))
        team.held("whole")
        team.kubectl("delete", "pod", "whole")
        node.tell_nvml()
        node.shows()
    assert team.phase("victim") == "Running"
    node.tell_nvml("0 lost", "1 lost")
    node.shows("CardsFailed", [(0, "Lost"), (1, "Lost")])
    node.replace_agent()
    node.shows("CardsFailed", [(0, "Lost"), (1, "Lost")])


@pytest.mark.slow
@pytest.mark.parametrize("action", ["bus-reset", "reboot"])
def test_a_card_is_withdrawn_while_the_driver_asks_for_any_kind_of_reset(node, action):
    node.tell_nvml(f"0 {action}", "1 drain-p2p")
    node.shows(withheld=[(0, "Unhealthy")])
    node.tell_nvml()
    node.shows()
