"""One run: the pods, and what must hold at the end."""

import contextlib
import time
from collections import Counter
from random import Random

from chaos.faults import NODES, Faults
from chaos.outcomes import NO_BURST, STARVED, UNLIMITED, has_ended, judge
from chaos.watcher import PodWatcher
from harness.api import Api, Refused, counters
from harness.cluster import (
    SIZE,
    Namespace,
    cluster,
    container,
    elastic,
    labelled,
    pod,
    quota,
    scrape,
    settle,
)
from support import GIB, until

# Together they ask for more than the cards have. Each is a limit and a guarantee, in GiB.
TEAMS = {"chaos-a": (70, 40), "chaos-b": (50, 20), "chaos-c": (30, 0)}
SIZES_GIB = [1, 2, 3, 5, 8, 10]
FRACTIONS = ["5%", "12%"]
STALL_SECONDS = 300

# No share is this large. Only the guard's own refusal will do. The pod leaves that and its cards in
# its status, to be compared with its placement.
TRY_FOR_MORE = f"""
said=$(timeout 60 gpu-hold 11Gi 2>&1)
{{ echo "$said"; cat /.tranche/pool/limit; }} >>/dev/termination-log
case $said in *"limit are in use"*) ;; *) exit {UNLIMITED} ;; esac
"""
USE_SHARE = f"""
gpu-hold 512Mi >/tmp/said 2>&1 &
until [ -s /tmp/said ]; do sleep 0.2; done
grep -q ^held /tmp/said || {{ cat /tmp/said >/dev/termination-log; exit {STARVED}; }}
"""
# It is idle for long enough to be parked between its calls.
BURST = f"""
gpu-hold 1Gi 5 >/dev/termination-log 2>&1 &
until grep -q 'call 3' /dev/termination-log; do
  grep -q '^gpu-hold: out of memory' /dev/termination-log && exit {NO_BURST}
  grep -q '^gpu-hold:' /dev/termination-log && exit 1
  sleep 0.5
done
"""


def elastic_plan(random, number):
    app = container(command=["sh", "-c", BURST])
    share, park_after = random.choice(["0", "512Mi"]), random.choice(["2s", "2s", None])
    limit = f"{2048 - number % 200}Mi"
    made = elastic(f"p{number}", share, limit, park_after, containers=[app], restartPolicy="Never")
    new_share = random.choice(["0", "1536Mi"]) if random.random() < 0.2 else None
    return random.choice([*TEAMS]), labelled(made, chaos="yes"), new_share


def plan(random, number):
    if number % 5 == 0:
        return elastic_plan(random, number)
    # No two pods that run together have the same amount, so a neighbour's limit would show.
    amounts = [f"{1024 * size - number % 200}Mi" for size in SIZES_GIB]
    script = f"{TRY_FOR_MORE} {USE_SHARE} sleep {random.randint(1, 12)}; {TRY_FOR_MORE}"
    more = {"containers": [container(command=["sh", "-c", script])], "restartPolicy": "Never"}
    if random.random() < 0.15:
        more["initContainers"] = [container("init", command=["sh", "-c", TRY_FOR_MORE])]
        more["annotations"] = {"tranche.dev/containers": "init,app"}
    elif random.random() < 0.1:
        more["annotations"] = {"tranche.dev/gpus": "2"}
    made = labelled(pod(f"p{number}", random.choice(amounts + FRACTIONS), **more), chaos="yes")
    new_size = random.choice(amounts) if random.random() < 0.2 else None
    return random.choice([*TEAMS]), made, new_size


def run_pods(api, watcher, faults, plans, at_once):
    """Gives how many times a pod could not be created."""
    out, resizes, failed_calls = set(), {}, 0
    progress = time.monotonic()
    while plans or out or watcher.pods:
        pods = watcher.pods
        assert watcher.is_alive(), "the watch has failed"
        faults.check()
        if ended := out & set(watcher.outcomes):
            out -= ended
            progress = time.monotonic()
        assert time.monotonic() < progress + STALL_SECONDS, (
            f"the watch last heard from the API server {watcher.silence():.0f} s ago. "
            f"Stuck: { {name: pods.get(name, {}).get('status') for name in out} }"
        )
        for name, each in pods.items():
            path = f"/api/v1/namespaces/{each['metadata']['namespace']}/pods/{name}"
            with contextlib.suppress(Refused):
                if has_ended(each):
                    api.call("DELETE", path)
                elif each["status"]["phase"] == "Running" and (size := resizes.pop(name, None)):
                    api.call("PATCH", path, {"metadata": {"annotations": {SIZE: size}}})
        while plans and len(out) < at_once:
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
        found += [mount for mount in mounts if "/var/lib/tranche/pods" in mount]
        found += cluster("on", node, "find", "/run/cdi", "-name", "*-container_*").stdout.split()
        status = system.get("gpunode", node)["status"]
        found += status.get("pods", []) + [card for card in status["cards"] if card["bookedBytes"]]
    found += [team.name for team in teams if team.get("gmq", "q")["status"]["booked"] != "0"]
    metrics = scrape(system)
    found += [line for line in metrics.splitlines() if 'pod="' in line]
    bookings = counters(metrics, "tranche_bookings")
    return found + ([] if bookings == [({}, 0)] else [f"bookings: {bookings}"])


def run(count, seed, at_once=30, has_dra=False):
    print(f"{count} pods, from the seed {seed}", flush=True)
    api, system, random = Api(), Namespace("tranche-system"), Random(seed)
    teams = [Namespace(name).create() for name in TEAMS]
    for team, (limit, guaranteed) in zip(teams, TEAMS.values(), strict=True):
        team.apply(quota("q", f"{limit}Gi", guaranteed=f"{guaranteed}Gi"))
        team.quota_shows("q", booked="0")
    nodes = system.get("gpunodes")["items"]
    cards = {
        card["uuid"]: card["capacityBytes"] for node in nodes for card in node["status"]["cards"]
    }
    watcher = PodWatcher(api, cards, {name: limit * GIB for name, (limit, _) in TEAMS.items()})
    plans = [plan(random, number) for number in range(count)]
    faults, began = Faults(system, random, watcher, with_reboots=has_dra), time.monotonic()
    watcher.start()
    faults.start()
    try:
        failed_calls = run_pods(api, watcher, faults, plans, at_once)
        until(lambda: faults.check() or faults.has_made_each(), 300)
    finally:
        faults.done.set()
        faults.join()
    faults.check()

    outcomes = Counter(watcher.outcomes.values())
    print(f"In {(time.monotonic() - began) / 60:.0f} min, killed: {dict(faults.made)}")
    print(f"These kills found nothing to kill: {dict(faults.missed)}")
    print(*(f"{pods:5} {what}" for what, pods in outcomes.most_common()), sep="\n")
    print(f"Creating a pod had to be tried again {failed_calls} times")
    fullest = ", ".join(f"{fraction:.0%}" for _, fraction in sorted(watcher.fullest.items()))
    print(f"In {watcher.states} states, the cards and quotas were at most this full: {fullest}")
    print(f"{len(watcher.parked)} pods were seen parked")
    assert watcher.parked, "no pod was parked"
    assert not watcher.breaches, watcher.breaches
    assert outcomes.total() == count
    judge(outcomes, at_once, faults.made["node"] if has_dra else None)

    faults.replace_those_in_back_off()
    settle(system)
    with contextlib.suppress(AssertionError):
        until(lambda: not leftovers(system, teams), 120, pause=2)
    assert not (left := leftovers(system, teams)), left
    print("No pool, booking or series is left")
    cluster("kubectl", "delete", "namespace", *TEAMS, "--wait=false")
