"""`tranche top`, with figures that agents have measured."""

import json

from harness.cluster import container, pod, quota
from support import GIB, MIB, until


def test_it_shows_use_peak_and_refusals(team):
    spike = container(command=["sh", "-c", "timeout 2 gpu-hold 3Gi; exec gpu-hold 1Gi"])
    greedy = container(command=["sh", "-c", "gpu-hold 5Gi; gpu-hold 6Gi; exec gpu-hold 1Gi"])
    team.apply(quota("team", "30Gi"))
    team.apply(
        pod("idle", "20Gi", node="node2", containers=[spike]),
        pod("greedy", "4Gi", node="node2", containers=[greedy]),
    )
    team.quota_shows("team", used="2304Mi")

    def look():
        return json.loads(team.tranche("top", "-ojson", "--suggest-after=0").stdout)

    until(lambda: look()["quotas"][0]["refusals"] == 2)
    view = look()
    keys = ("limitBytes", "usedBytes", "peakBytes", "refusals", "suggestedBytes")
    assert {pool["name"]: [pool[key] for key in keys] for pool in view["pools"]} == {
        "idle": [20 * GIB, 1152 * MIB, 3200 * MIB, 0, 4 * GIB],
        "greedy": [4 * GIB, 1152 * MIB, 1152 * MIB, 2, None],
    }
    (card,) = (card for card in view["cards"] if card["node"] == "node2")
    assert (card["bookedBytes"], card["limitBytes"], card["refusals"]) == (24 * GIB, 80 * GIB, 2)
