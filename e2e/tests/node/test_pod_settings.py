"""The chart's values for the labels, the placement and the replacement of Tranche's own pods."""

import pytest

from harness.cluster import AGENT, OPERATOR, cluster, pod, settings
from support import CHART, until

pytestmark = pytest.mark.slow

# As people write them: with numbers and booleans where Kubernetes wants text.
VALUES = """
commonLabels: {team: platform, cost-center: 12345678}
node:
  podLabels: {team: gpu, istio.io/inject: false}
  podAnnotations: {prometheus.io/port: 8080, note: "a: b # c"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node2]}]
  updateStrategy: {rollingUpdate: {maxUnavailable: 2}}
operator:
  podAnnotations: {prometheus.io/scrape: true}
  topologySpreadConstraints:
    - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
"""


def test_they_reach_the_pods_and_tranche_still_works(kubernetes, team, tmp_path):
    (values := tmp_path / "values.yaml").write_text(VALUES)
    with settings(kubernetes):
        cluster("helm", "-n", kubernetes.name, "upgrade", "tranche", CHART, "-f", values, "--wait")
        until(lambda: len(kubernetes.pods("-l", AGENT)) == 1)
        (agent,) = kubernetes.pods("-l", AGENT).values()
        labels = {"team": "gpu", "cost-center": "12345678", "istio.io/inject": "false"}
        annotations = {"prometheus.io/port": "8080", "note": "a: b # c"}
        assert agent["spec"]["nodeName"] == "node2"
        assert labels.items() <= agent["metadata"]["labels"].items()
        assert annotations.items() <= agent["metadata"]["annotations"].items()

        replicas = kubernetes.pods("-l", f"{OPERATOR},team=platform").values()
        assert len(replicas) == 2
        for replica in replicas:
            assert replica["metadata"]["annotations"]["prometheus.io/scrape"] == "true"
            _, by_zone = replica["spec"]["topologySpreadConstraints"]
            selected = by_zone["labelSelector"]["matchLabels"]
            assert selected["app.kubernetes.io/component"] == "operator"

        daemon_set = kubernetes.get("daemonset", "tranche-node")
        deployment = kubernetes.get("deployment", "tranche-operator")
        assert daemon_set["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == 2
        assert deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
        assert kubernetes.get("service", "tranche")["metadata"]["labels"]["team"] == "platform"

        team.apply(pod("p", "2Gi"))
        assert team.held("p") == (1, 2048)


def test_on_delete_leaves_the_agents_running(kubernetes):
    before = kubernetes.pods("-l", AGENT).keys()
    with settings(kubernetes, "node.updateStrategy.type=OnDelete", "node.podLabels.new=yes"):

        def has_seen_the_change():
            found = kubernetes.get("daemonset", "tranche-node")
            return found["status"]["observedGeneration"] == found["metadata"]["generation"]

        until(has_seen_the_change)
        agents = kubernetes.pods("-l", AGENT)
        assert agents.keys() == before
        assert not any("deletionTimestamp" in agent["metadata"] for agent in agents.values())
