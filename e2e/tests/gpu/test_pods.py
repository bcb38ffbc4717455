"""PyTorch, JAX and CuPy pods on one real card, in the local cluster installed from the chart."""

import re
import time

from harness.cluster import container, placement, pod, pools, quota, unguarded_pod
from harness.frameworks import by_pod, framework_pod, report_of, says
from support import MIB, until
from support.nvml import Peaks

SHARES = {"torch": "4Gi", "jax": "25%", "cupy": "6Gi"}


def evict_one_that_slips_the_guard(team, card):
    before = card.memory().used
    team.apply(unguarded_pod("cheat", "1Gi", "2Gi"))
    until(lambda: card.memory().used > before + 2048 * MIB, pause=0.01)
    began = time.monotonic()
    over = until(lambda: (it := team.limited("cheat")) and it["reason"] == "OverLimit" and it)
    reported = time.monotonic() - began
    until(lambda: "cheat" not in team.pods())
    print(f"a pod with no guard was reported after {reported:.1f} s: {over['message']}")
    print(f"  it was gone after {time.monotonic() - began:.1f} s")


def test_three_frameworks_fill_their_shares_and_outlast_a_pod_with_no_guard(
    needs, card, team, image
):
    needs(*SHARES)
    print(team.kubectl("get", "gpunodes", "-o", "wide").stdout)
    before = card.memory().used
    with Peaks(lambda: by_pod(card)) as peaks:
        team.apply(quota("team", "50%"), *(framework_pod(*each, image) for each in SHARES.items()))
        reports = {name: report_of(team, name) for name in SHARES}
    pods = team.pods()
    assert all(each["status"]["phase"] == "Running" for each in pods.values())

    limits = {name: placement(pods[name])["app"][1] for name in SHARES}
    for name, report in reports.items():
        limit, peak = limits[name], peaks[pods[name]["metadata"]["uid"]]
        query = ["--query-gpu=memory.total", "--format=csv,noheader"]
        smi = team.run_in(name, "nvidia-smi", *query).stdout.strip()
        print(
            f"{name}: asked {SHARES[name]}, limit {limit // MIB} MiB,"
            f" sees {report['total'] // MIB} MiB, nvidia-smi {smi},"
            f" filled {report['reached'] // MIB} MiB, peak by NVML {peak // MIB} MiB\n"
            f"  refused with {report['refusal']}; recovered: {report['recovered']}"
        )
        assert report["total"] == limit and smi == f"{limit // MIB} MiB"
        assert limit / 2 < report["reached"] < peak <= limit and report["recovered"]
        assert re.search("out ?of ?memory|RESOURCE_EXHAUSTED", report["refusal"], re.IGNORECASE)
        reason = until(lambda name=name: team.limited(name))["reason"]
        print(f"  its condition gives the limit as in force by: {reason}")
        assert reason.startswith("Guard")
    lost, allowed = peaks["card"] - before, sum(limits.values())
    print(f"the card lost at most {lost // MIB} MiB, of {allowed // MIB} MiB allowed\n")
    assert lost <= allowed
    print(team.kubectl("get", "gpumemoryquotas").stdout)
    assert team.get("gpunode", "node1")["status"]["cards"][0]["unbookedUseBytes"] == 0

    evict_one_that_slips_the_guard(team, card)
    assert all(team.phase(name) == "Running" for name in SHARES)


def test_two_containers_draw_on_one_pool(team):
    """Such containers get their pool's own file for the control device."""
    both = {"annotations": {"tranche.dev/containers": "app,peer"}}
    team.apply(
        pod("pair", "4Gi", containers=[container(hold="1Gi"), container("peer", "1Gi")], **both)
    )
    assert team.held("pair") == team.held("pair", "peer") == (1024, 4096)
    assert "out of memory" in team.run_in("pair", "gpu-hold", "1Gi").stderr


def test_jax_and_cupy_each_have_most_of_a_share_in_turn(needs, team, image):
    needs("jax", "cupy")
    name, annotations = "turns", {"tranche.dev/allocator": "shared"}
    program = "framework_programs.py", "jax_and_cupy_take_turns"
    team.apply(framework_pod(name, "8Gi", image, *program, annotations=annotations))
    until(lambda: team.phase(name) in ("Succeeded", "Failed"), 120)
    assert team.phase(name) == "Succeeded", team.logs(name)


def test_a_running_pod_is_resized(needs, card, team, image):
    """A PyTorch process takes all that it can, while its pod grows and then shrinks."""
    needs("torch")
    name = "elastic"

    def reaches(total, least):
        def find():
            lines = says(team, name, r"^total (\d+) held (\d+) at (\S+)")
            return next(
                (line for line in lines if int(line[0]) == total and int(line[1]) >= least), None
            )

        return float(until(find, 120)[2])

    def figures():
        (grant,) = pools(each := team.get("pod", name))[0]["cards"]
        held = by_pod(card)[each["metadata"]["uid"]]
        return [size // MIB for size in (grant["limit"], grant["booked"], held)]

    def show(title):
        limit, booked, held = figures()
        print(f"{title}: limit {limit} MiB, booked {booked} MiB, held by NVML {held} MiB")
        assert held <= booked

    team.apply(framework_pod(name, "2Gi", image, "elastic.py"))
    reaches(2048, 1024)
    show("before growing")
    began = time.time()
    team.resize(name, "10Gi")
    took = reaches(10240, 2048) - began
    reaches(10240, 9216)
    show(f"the higher limit was in use after {took:.2f} s")
    assert took < 2

    began = time.time()
    team.resize(name, "3Gi")
    took = reaches(3072, 0) - began
    time.sleep(12)
    show(f"the lower limit was seen after {took:.2f} s, and 12 s later")
    assert took < 2 and figures()[2] > 9216 and name in team.staying()
    began = time.time()
    team.run_in(name, "touch", "/tmp/drop")
    until(lambda: figures()[1] == 3072)
    show(f"{time.time() - began:.1f} s after it freed its memory")
