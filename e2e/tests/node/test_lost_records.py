"""Pods whose files on the node have been emptied, wiped, or written by a later release."""

import pytest

from harness.cluster import pod, send_signal
from harness.node import STATE, Node
from support import GIB, until

pytestmark = pytest.mark.slow


@pytest.fixture
def node(kubernetes):
    return Node(kubernetes, "node2")


def start(team, name):
    """Gives the path of the pod's record."""
    team.apply(pod(name, "2Gi", node="node2"))
    team.held(name)
    until(lambda: reason(team, name) == "Guard")
    return f"{STATE}/pods/{team.get('pod', name)['metadata']['uid']}/assignments.json"


def reason(team, name):
    return (team.limited(name) or {}).get("reason")


def restart_container(team, name):
    send_signal(team.get("pod", name), "KILL", "app")

    def is_back():
        (status,) = team.get("pod", name)["status"]["containerStatuses"]
        return status["ready"] and status["restartCount"] == 1

    until(is_back)


def test_an_emptied_record_is_rebuilt_and_a_later_one_is_kept(node, team):
    emptied, later = start(team, "emptied"), start(team, "later")
    node.shell(f""": >{emptied}; echo '{{"version": 99}}' >{later}""")
    node.replace_agent()
    node.shows()
    for name in ("emptied", "later"):
        team.resize(name, "3Gi")
        limit = ["cat", "/.tranche/pool/limit"]
        until(lambda name=name, limit=limit: f" {3 * GIB}\n" in team.run_in(name, *limit).stdout)
        team.limit_says(name, "limited to 3Gi")
        restart_container(team, name)
        assert team.held(name) == (1, 3072)
    assert '"name":"emptied"' in node.shell(f"cat {emptied}")
    assert node.shell(f"cat {later}") == '{"version": 99}\n'


def test_after_a_wipe_a_pod_says_so_and_is_limited_again_when_it_restarts(node, team):
    record = start(team, "p")
    # A running agent would write its records again.
    send_signal(node.agent(), "STOP", "agent")
    # The ledgers' mount points cannot be removed.
    node.shell(f"rm -rf {STATE}/* || true")
    send_signal(node.agent(), "KILL", "agent")
    until(lambda: reason(team, "p") == "NoPool")
    until(lambda: '"name":"p"' in node.shell(f"cat {record} || true"))

    restart_container(team, "p")
    assert team.held("p") == (1, 2048)
    until(lambda: reason(team, "p") == "Guard")
    node.replace_agent()
    node.shows()


def test_a_state_folder_that_is_deleted_is_made_again(node, team):
    until(lambda: not node.shell(f"ls {STATE}/pods"))
    node.shell(f"rm -rf {STATE}")
    until(lambda: node.agent()["status"]["containerStatuses"][0]["restartCount"] > 0)
    team.apply(pod("p", "2Gi", node="node2"))
    assert team.held("p") == (1, 2048)
    node.replace_agent()
    node.shows()
