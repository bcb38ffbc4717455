"""vLLM in pods that share a card."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from gpu.vllm_client import TOKENS
from harness.cluster import cluster, ours, placement
from harness.frameworks import PROGRAMS, by_pod, framework_pod, says
from harness.load_pods import LoadPods
from harness.loads import SETTLING
from support import GIB, MIB, until
from support.nvml import Peaks

SERVERS = ["first", "second"]
SHARES = {"first": 10 * GIB, "second": 10 * GIB, "hog": 8 * GIB}
SECONDS = 8
RESTS = [0.15, 0]


def ask(team, callers, *names, seconds=SECONDS, rest=0):
    addresses = [f"{team.get('pod', name)['status']['podIP']}:8000" for name in names]
    client = [sys.executable, PROGRAMS / "vllm_client.py", seconds, callers, rest, *addresses]
    return json.loads(cluster("on", "control", *client).stdout)


def describe(times):
    middle, longest = 1e3 * median(times), 1e3 * max(times)
    return f"{len(times)} requests, median {middle:.0f} ms, longest {longest:.0f}"


def test_a_server_in_the_latency_class_is_faster_beside_training(needs, kubernetes, team, image):
    needs("vllm", programs=["gcc"])
    servers = {"latency": ours(compute_class="latency"), "plain": {}}
    for name, annotations in servers.items():
        command = ["vllm_server.py", "0.8", "7B"]
        team.apply(framework_pod(name, "24Gi", image, *command, annotations=annotations))
    with LoadPods(kubernetes, image) as pods, ThreadPoolExecutor() as threads:
        pods.start("trainer")
        pods.measure(0.1, trainer="training")
        until(lambda: all(says(team, name, "startup complete") for name in servers), 300, pause=1)
        ask(team, 1, *servers, seconds=1)
        (full_rate,), slower = pods.measure(trainer="training"), {"latency": [], "plain": []}
        for name in servers:
            (alone,) = ask(team, 1, name, seconds=3)
            print(f"{name}, alone: {describe(alone)}")
            for rest in RESTS:
                rate = threads.submit(pods.measure, SECONDS, trainer="training")
                time.sleep(SETTLING)
                (crowded,) = ask(team, 1, name, rest=rest)
                slower[name] += [figure(crowded) / figure(alone) for figure in (median, max)]
                print(f"{name}, beside training, with rests of {rest} s: {describe(crowded)}")
                print(f"  the trainer keeps {rate.result()[0] / full_rate:.2f} of its rate alone")
            team.kubectl("delete", "pod", name)
    # Without a margin, a class that did nothing would pass every other time.
    for latency, plain in zip(slower["latency"], slower["plain"], strict=True):
        assert latency < 0.9 * plain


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
        tokens = [TOKENS * len(times) for times in ask(team, 16, *SERVERS)]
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
