"""A state folder on a nodev disk on node1, and on one with SELinux labels on node2.

This kernel need not have SELinux: a label is an extended attribute, which root can set anyway.
"""

import sys

import pytest

from harness.cluster import cluster, container, ours, pod, settings, settle
from harness.node import STATE, Node
from support import CHART, until

pytestmark = pytest.mark.slow

DISK = "/var/lib/other-disk"
FOLDER = f"{DISK}/state"
LABELS = """
import os, sys
for path in sys.argv[1:]:
    print(os.getxattr(path, "security.selinux").decode().rstrip("\\0"))
"""


@pytest.fixture(scope="module")
def nodes(kubernetes):
    both = Node(kubernetes, "node1"), Node(kubernetes, "node2")
    for node, options in zip(both, ("nodev", "dev"), strict=True):
        node.shell(f"mkdir {DISK} && mount -t tmpfs -o {options} disk {DISK} && mkdir {FOLDER}")
    label = (
        f"import os; os.setxattr('{FOLDER}', 'security.selinux', b'system_u:object_r:var_lib_t:s0')"
    )
    cluster("on", "node2", sys.executable, "-c", label)
    try:
        with settings(kubernetes, f"node.stateDir={FOLDER}"):
            settle(kubernetes)
            yield both
    finally:
        for node in both:
            node.shell(f"umount --lazy {DISK} && rmdir {DISK}")


def pair(name, node):
    report = ["sh", "-c", "cat /dev/nvidiactl && stat -c %d:%i /dev/nvidiactl && gpu-hold 1Mi"]
    containers = [container(each, command=report) for each in ("app", "peer")]
    return pod(
        name, "1Gi", node=node, containers=containers, annotations=ours(containers="app,peer")
    )


def test_on_a_nodev_disk_a_pools_containers_still_share_a_control_device(nodes, team):
    team.apply(pair("p", "node1"))
    devices = [team.held("p", name) and team.logs("p", name).split()[0] for name in ("app", "peer")]
    assert devices[0] == devices[1]
    # Some runtimes drop nodev from a container's mounts, so it is also opened on the node.
    nodes[0].shell(f"cat $(find {FOLDER}/pods -name nvidiactl) /dev/null")


def test_all_that_a_container_mounts_has_the_label_that_containers_may_read(nodes, team):
    _, node = nodes
    team.apply(pair("p", "node2"))
    team.held("p")
    team.held("p", "peer")
    everything = f"find {FOLDER}/lib {FOLDER}/pods/* {FOLDER}/so {FOLDER}/tranche-cdi-hook"
    # The agent's own record is not mounted, and here a link's label cannot be read.
    paths = node.shell(f"{everything} ! -type l ! -name assignments.json").split()
    names = {path.rsplit("/", 1)[1] for path in paths}
    assert {"libtranche_guard.so", "limit", "ledger", "nvidiactl", "app.image.preload"} <= names
    labels = cluster("on", "node2", sys.executable, "-c", LABELS, *paths).stdout.split()
    assert set(labels) == {"system_u:object_r:container_file_t:s0"}


def test_the_folder_cannot_change_under_a_running_pod(nodes, kubernetes, team):
    team.apply(pod("p", "1Gi"))
    team.held("p")
    team.kubectl("wait", "--for=condition=tranche.dev/GpuMemoryLimited", "pod/p")
    upgrade = ["helm", "-n", kubernetes.name, "upgrade", "tranche", CHART, "--dry-run=server"]

    def refusal(folder):
        return cluster(*upgrade, f"--set=node.stateDir={folder}", check=False).stderr

    expected = f"cannot change from {FOLDER} while pods have shares, such as {team.name}/p"
    until(lambda: expected in refusal(STATE))
    assert not refusal(f"{FOLDER}/")
