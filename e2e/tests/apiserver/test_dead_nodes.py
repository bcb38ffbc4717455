"""A GpuNode whose agent is not there to say that it is not ready."""

from support import until


def test_the_gpunode_of_a_node_that_is_not_ready_says_so(kubernetes, plane):
    def row(name):
        return kubernetes.kubectl("get", "gpunode", name, "--no-headers").stdout.split()[1:3]

    before = kubernetes.get("gpunode", "node2")["status"]
    lost = {"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}
    plane.call("PATCH", "/api/v1/nodes/node2/status", {"status": {"conditions": [lost]}})
    until(lambda: row("node2") == ["False", "NodeNotReady"], 20)
    assert kubernetes.get("gpunode", "node2")["status"]["cards"] == before["cards"]
    assert row("node1") == ["True", "Ready"]
