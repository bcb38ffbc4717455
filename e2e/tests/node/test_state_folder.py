"""A state folder that is someone else's on node1, and on a small noexec disk on node2."""

import pytest

from harness.cluster import pod, settings
from harness.node import Node
from support import GIB, until

pytestmark = pytest.mark.slow

# Each node has a /var/lib of its own.
DISK = "/var/lib/test-disk"
FOLDER = f"{DISK}/state"
THEIRS = ["lib/mysql/ibdata1", "pods/notes/today", "cards.json"]
LISTING = f"find {FOLDER} -printf '%p %m %s\\n' | sort"


@pytest.fixture(scope="module")
def nodes(kubernetes):
    """Both nodes, and what was in the first one's folder."""
    taken, small = Node(kubernetes, "node1"), Node(kubernetes, "node2")
    for file in THEIRS:
        taken.shell(f"install -D /etc/passwd {FOLDER}/{file}")
    small.shell(f"mkdir {DISK} && mount -t tmpfs -o size=200m,noexec,nodev small {DISK}")
    before = taken.shell(LISTING)
    try:
        with settings(kubernetes, f"node.stateDir={FOLDER}"):
            kubernetes.kubectl("rollout", "status", "daemonset/tranche-node", "--timeout=120s")
            yield taken, small, before
    finally:
        taken.shell(f"rm -r {DISK}")
        small.shell(f"umount --lazy {DISK} && rmdir {DISK}")


def test_a_folder_with_files_of_its_own_is_refused_and_left_alone(nodes):
    node, _, before = nodes
    message = node.shows("StateUnusable")["conditions"][0]["message"]
    assert f"{FOLDER} is not Tranche's own folder" in message
    try:
        node.kubectl("annotate", "tranche.dev/maintenance=true")
        node.shows("Maintenance")
    finally:
        node.kubectl("annotate", "tranche.dev/maintenance-")
    assert node.shell(LISTING) == before


def test_on_a_noexec_disk_the_folder_alone_is_mounted_with_exec_and_only_once(nodes, team):
    _, node, _ = nodes

    def options(path):
        lines = node.shell(f"findmnt --noheadings --output=VFS-OPTIONS --mountpoint={path}")
        return [{"noexec", "nodev"} & set(line.split(",")) for line in lines.split()]

    team.apply(pod("before", "2Gi", node="node2"))
    assert team.held("before") == (1, 2048)
    node.replace_agent()
    team.apply(pod("after", "3Gi", node="node2"))
    assert team.held("after") == (1, 3072)
    assert "out of memory" in team.run_in("before", "gpu-hold", "2Gi").stderr
    assert options(FOLDER) == [set()] and options(DISK) == [{"noexec", "nodev"}]
    # If their files went later, that would make room on the disk that the next test fills.
    team.kubectl("delete", "pods", "--all")
    until(lambda: not node.shell(f"ls {FOLDER}/pods"))


def test_a_full_disk_makes_the_node_not_ready_and_a_shrink_is_done_only_once_applied(nodes, team):
    _, node, _ = nodes

    def resized():
        return team.condition("p", "tranche.dev/GpuMemoryResized") or {}

    team.apply(pod("p", "4Gi", node="node2"))
    team.held("p")
    node.shell(f"cat /dev/zero >{FOLDER}/filler || true")
    assert "No space left" in node.shows("StateUnusable")["conditions"][0]["message"]
    team.resize("p", "2Gi")
    (stuck,) = until(lambda: node.status().get("stuckResizes"))
    assert "cannot write" in stuck["message"] and resized().get("status") != "True"

    node.shell(f"rm {FOLDER}/filler")
    until(lambda: resized().get("status") == "True")
    assert f" {2 * GIB}\n" in team.run_in("p", "cat", "/.tranche/pool/limit").stdout
    node.shows()
    until(lambda: "stuckResizes" not in node.status())


def test_what_is_mounted_in_a_pods_folder_outlasts_the_pod(nodes, team):
    _, node, _ = nodes
    team.apply(pod("p", "1Gi", node="node2"))
    team.held("p")
    uid = team.get("pod", "p")["metadata"]["uid"]
    inside, data = f"{FOLDER}/pods/{uid}/mounted", f"{FOLDER}/data"
    node.shell(f"mkdir {inside} {data} && touch {data}/file && mount --bind {data} {inside}")
    team.kubectl("delete", "pod", "p")
    logs = ["logs", node.agent()["metadata"]["name"]]
    until(lambda: f"cannot remove {FOLDER}/pods/{uid}" in node.system.kubectl(*logs).stdout)
    assert node.shell(f"ls {data}") == "file\n"
