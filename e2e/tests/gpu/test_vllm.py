"""vLLM in pods that share a card."""

import json
import sys

from harness.cluster import cluster, placement
from harness.frameworks import PROGRAMS, by_pod, framework_pod, says
from support import GIB, MIB, until
from support.nvml import Peaks

SERVERS = ["first", "second"]
SHARES = {"first": 10 * GIB, "second": 10 * GIB, "hog": 8 * GIB}
SECONDS = 8


def test_two_servers_answer_while_a_third_pod_is_refused_memory(needs, card, team, image):
    needs("vllm", programs=["gcc"])

    def refusals():
        return len(says(team, "hog", r"^out of memory"))

    with Peaks(lambda: by_pod(card)) as peaks:
        team.apply(
            *(framework_pod(name, "10Gi", image, "vllm_server.py", "0.8") for name in SERVERS)
        )
        team.apply(framework_pod("hog", "8Gi", image, "model_server.py"))
        until(lambda: all(says(team, name, "startup complete") for name in SERVERS), 300, pause=1)
        pods, before = team.pods(), until(refusals)
        addresses = [f"{pods[name]['status']['podIP']}:8000" for name in SERVERS]
        client = [sys.executable, PROGRAMS / "vllm_client.py", SECONDS, *addresses]
        tokens = json.loads(cluster("on", "control", *client).stdout)
        refused = refusals() - before

    print(
        f"tokens a second: {[each // SECONDS for each in tokens]}; the third was refused {refused} times"
    )
    assert min(tokens) > 1000 and refused > 10
    assert len({placement(each)["app"][0] for each in pods.values()}) == 1
    for name, share in SHARES.items():
        peak = peaks[pods[name]["metadata"]["uid"]]
        print(f"  {name} held at most {peak // MIB} MiB of {share // MIB}")
        assert share * 0.7 < peak <= share and team.phase(name) == "Running"
