"""Runs pods through the local cluster while agents, operators, kubelets and the API server are killed.

The seed chooses the pods and the faults. Their timing is the machine's.
"""

import argparse
import contextlib
import secrets
import time
from collections import Counter
from random import Random

from chaos.faults import NODES, Faults
from chaos.witness import UNLIMITED, Witness, has_ended
from harness.api import Api, Refused, counters, join_control_network
from harness.cluster import (
    SIZE,
    Namespace,
    cluster,
    container,
    labelled,
    pod,
    quota,
    running_cluster,
    scrape,
    settle,
)
from support import GIB, until

# Together they ask for more than the cards have. Each is a limit and a guarantee, in GiB.
TEAMS = {"chaos-a": (70, 40), "chaos-b": (50, 20), "chaos-c": (30, 0)}
SHARES = ["1Gi", "2Gi", "3Gi", "5Gi", "8Gi", "10Gi", "5%", "12%"]
AT_ONCE = 30
STALL_SECONDS = 300

# No share is this large. Only the guard's own refusal will do.
TRY_FOR_MORE = f"""
said=$(timeout 60 gpu-hold 11Gi 2>&1)
case $said in *"limit are in use"*) ;; *) echo "$said" >/dev/termination-log; exit {UNLIMITED} ;; esac
"""


def plan(random, number):
    script = f"{TRY_FOR_MORE} gpu-hold 512Mi & sleep {random.randint(1, 12)}; {TRY_FOR_MORE}"
    more = {"containers": [container(command=["sh", "-c", script])], "restartPolicy": "Never"}
    if random.random() < 0.15:
        more["initContainers"] = [container("init", command=["sh", "-c", TRY_FOR_MORE])]
        more["annotations"] = {"tranche.dev/containers": "init,app"}
    elif random.random() < 0.1:
        more["annotations"] = {"tranche.dev/gpus": "2"}
    made = labelled(pod(f"p{number}", random.choice(SHARES), **more), chaos="yes")
    new_size = random.choice(SHARES[:6]) if random.random() < 0.2 else None
    return random.choice([*TEAMS]), made, new_size


def run_pods(api, witness, plans):
    """Gives how many times a pod could not be created."""
    out, resizes, failed_calls = set(), {}, 0
    progress = time.monotonic()
    while plans or out or witness.pods:
        pods = witness.pods
        assert witness.is_alive()
        if ended := out & set(witness.outcomes):
            out -= ended
            progress = time.monotonic()
        assert time.monotonic() < progress + STALL_SECONDS, (
            f"stuck: { {name: pods.get(name, {}).get('status') for name in out} }"
        )
        for name, each in pods.items():
            path = f"/api/v1/namespaces/{each['metadata']['namespace']}/pods/{name}"
            with contextlib.suppress(Refused):
                if has_ended(each):
                    api.call("DELETE", path)
                elif each["status"]["phase"] == "Running" and (size := resizes.pop(name, None)):
                    api.call("PATCH", path, {"metadata": {"annotations": {SIZE: size}}})
        while plans and len(out) < AT_ONCE:
            team, made, size = plans[-1]
            try:
                api.call("POST", f"/api/v1/namespaces/{team}/pods", made)
            except Refused as error:
                if error.status != 409:
                    failed_calls += 1
                    break
            out.add(name := made["metadata"]["name"])
            resizes[name] = size
            plans.pop()
            if len(plans) % 100 == 0:
                print(f"  {len(plans)} to go", flush=True)
        time.sleep(0.5)
    return failed_calls


def leftovers(system, teams):
    found = []
    for node in NODES:
        found += cluster("on", node, "ls", "/var/lib/tranche/pods").stdout.split()
        mounts = cluster("on", node, "cat", "/proc/mounts").stdout.splitlines()
        found += [it for it in mounts if "/var/lib/tranche/pods" in it]
        status = system.get("gpunode", node)["status"]
        found += status.get("pods", []) + [it for it in status["cards"] if it["bookedBytes"]]
    found += [it.name for it in teams if it.get("gmq", "q")["status"]["booked"] != "0"]
    metrics = scrape(system)
    found += [line for line in metrics.splitlines() if 'pod="' in line]
    bookings = counters(metrics, "tranche_bookings")
    return found + ([] if bookings == [({}, 0)] else [f"bookings: {bookings}"])


def main(count, seed):
    print(f"{count} pods, from the seed {seed}", flush=True)
    join_control_network()
    api, system, random = Api(), Namespace("tranche-system"), Random(seed)
    teams = [Namespace(name).create() for name in TEAMS]
    for team, (limit, guaranteed) in zip(teams, TEAMS.values(), strict=True):
        team.apply(quota("q", f"{limit}Gi", guaranteed=f"{guaranteed}Gi"))
        team.quota_shows("q", booked="0")
    nodes = system.get("gpunodes")["items"]
    cards = {it["uuid"]: it["capacityBytes"] for node in nodes for it in node["status"]["cards"]}
    witness = Witness(api, cards, {name: limit * GIB for name, (limit, _) in TEAMS.items()})
    plans = [plan(random, number) for number in range(count)]
    faults, began = Faults(system, random), time.monotonic()
    witness.start()
    faults.start()
    failed_calls = run_pods(api, witness, plans)
    until(lambda: len(faults.made) == 4, 300)
    faults.done.set()
    faults.join()

    outcomes = Counter(witness.outcomes.values())
    print(f"In {(time.monotonic() - began) / 60:.0f} min, killed: {dict(faults.made)}")
    print(*(f"{pods:5} {what}" for what, pods in outcomes.most_common()), sep="\n")
    print(f"Creating a pod had to be tried again {failed_calls} times")
    fullest = ", ".join(f"{it:.0%}" for _, it in sorted(witness.fullest.items()))
    print(f"In {witness.states} states, the cards and quotas were at most this full: {fullest}")
    assert not witness.breaches, witness.breaches
    assert not any(what.startswith("UNLIMITED") for what in outcomes)
    assert outcomes.total() == count and outcomes["ran under its limit"] > count / 2

    until(lambda: system.kubectl("get", "--raw", "/readyz", check=False).returncode == 0)
    faults.replace_those_in_back_off()
    settle(system)
    with contextlib.suppress(AssertionError):
        until(lambda: not leftovers(system, teams), 120, pause=2)
    assert not (left := leftovers(system, teams)), left
    print("No pool, booking or series is left")
    cluster("kubectl", "delete", "namespace", *TEAMS, "--wait=false")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pods", type=int, default=1000)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
options = parser.parse_args()
with running_cluster("simulated"):
    main(options.pods, options.seed)
