"""`delivery: dra` on a real card, with a reboot of the node's processes."""

import time

from harness.cluster import cluster, delivery, ours, settle
from harness.frameworks import framework_pod, report_of, says
from harness.node import Node
from support import GIB, until


def test_pods_are_limited_and_parked_and_come_back_after_a_reboot(needs, kubernetes, team, image):
    needs("torch")
    elastic = ours(gpu_memory_limit="3Gi", park_after="2s", compute_limit="50%")
    pods = [
        framework_pod("torch", "4Gi", image),
        framework_pod("idle", "0", image, "parked_server.py", "3072", annotations=elastic),
    ]
    for each in pods:
        each["spec"]["restartPolicy"] = "Always"

    def check():
        report = report_of(team, "torch")
        assert report["total"] == 4 * GIB and 2 * GIB < report["reached"] < 4 * GIB
        until(lambda: says(team, "idle", "^ready") and team.is_parked("idle"))

    def are_running_again(*found):
        statuses = [each["status"]["containerStatuses"][0] for each in found]
        return all(it["restartCount"] and "running" in it["state"] for it in statuses)

    with delivery(kubernetes, "dra"):
        team.apply(*pods)
        check()
        assert all(each["spec"]["resourceClaims"] for each in team.pods().values())
        node = Node(kubernetes)
        cluster("reboot", "node1")
        until(lambda: are_running_again(node.agent()), 120)
        began = time.monotonic()
        until(lambda: are_running_again(*team.pods().values()), 20)
        print(f"the pods were back {time.monotonic() - began:.1f} s after the agent")
        check()
        settle(kubernetes)
        team.kubectl("delete", "pod", "--all", "--timeout=30s")
