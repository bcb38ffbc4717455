"""top, why and doctor, and the events that they draw on."""

import json
import os
import re
import subprocess
import sys

import pytest

from harness.cluster import (
    cluster,
    container,
    ours,
    pod,
    python_pod,
    quota,
    settings,
    unguarded_pod,
)
from support import BUILT, GIB, MIB, ROOT, TRANCHE, until

GREEDY = container(command=["sh", "-c", "gpu-hold 5Gi; gpu-hold 6Gi; exec gpu-hold 1Gi"])


def pool_of(team, name):
    pools = json.loads(team.tranche("top", "-o", "json").stdout)["pools"]
    return next(it for it in pools if it["name"] == name)


def test_top_shows_limit_use_peak_and_refusals(team, rival):
    spike = container(command=["sh", "-c", "timeout 2 gpu-hold 3Gi; exec gpu-hold 1Gi"])
    team.apply(quota("team", "30Gi"))
    team.apply(
        pod("idle", "20Gi", node="node2", containers=[spike]),
        pod("greedy", "4Gi", node="node2", containers=[GREEDY]),
    )
    rival.apply(pod("other", "1Gi", node="node1"))
    until(lambda: len(team.staying()) == 2)
    team.apply(pod("late", "8Gi"))
    team.quota_shows("team", used="2304Mi", waitingPods=1)
    until(lambda: pool_of(team, "greedy")["refusals"] == 2)

    view = json.loads(team.tranche("top", "-ojson", "--suggest-after=0").stdout)
    keys = ("limitBytes", "usedBytes", "peakBytes", "refusals", "suggestedBytes")
    assert {it["name"]: [it[key] for key in keys] for it in view["pools"]} == {
        "idle": [20 * GIB, 1152 * MIB, 3200 * MIB, 0, 4 * GIB],
        "greedy": [4 * GIB, 1152 * MIB, 1152 * MIB, 2, None],
    }
    (card,) = (it for it in view["cards"] if it["node"] == "node2")
    assert (card["bookedBytes"], card["limitBytes"], card["refusals"]) == (24 * GIB, 80 * GIB, 2)
    assert (
        view["waiting"][0]["why"]
        == "the pod needs 8Gi of GPU memory and quota team has 6Gi left (24Gi of 30Gi booked)"
    )
    assert [view["quotas"][0][key] for key in ("limitBytes", "bookedBytes", "refusals")] == [
        30 * GIB,
        24 * GIB,
        2,
    ]

    table = team.tranche("top", "--suggest-after", "1s").stdout
    assert re.search(
        r"idle +node2 +GPU-\w{8} +██▒▒·{16} +1.1Gi +3.1Gi +20Gi +0 +4Gi would do\n", table
    ), table
    assert "other" not in table and "\x1b" not in table
    assert "would do" not in team.tranche("top").stdout
    assert re.search(f"{rival.name} +other", team.tranche("top", "-A").stdout)
    plugin = ["env", f"PATH={TRANCHE.parent}:{os.environ['PATH']}", "kubectl", "tranche"]
    assert "greedy" in cluster("on", "control", *plugin, "-n", team.name, "top").stdout
    watched = cluster("on", "control", "timeout", 5, TRANCHE, "top", "-Aw", "-ojson", check=False)
    assert len([json.loads(line) for line in watched.stdout.splitlines()]) >= 2


def test_kubectls_flags_work_and_a_team_sees_what_it_may(team):
    team.apply(pod("mine", "2Gi"))
    team.held("mine")
    team.kubectl(
        "create",
        "rolebinding",
        "ann",
        "--clusterrole=view",
        "--serviceaccount",
        f"{team.name}:default",
    )
    token, state = (
        team.kubectl("create", "token", "default").stdout.strip(),
        os.environ["CLUSTER_DIR"],
    )
    by_hand = ["--kubeconfig=/dev/null", "-s", "10.200.0.1", "--token", token]
    for flags in (
        ["--as", f"system:serviceaccount:{team.name}:default", "--context=c"],
        [*by_hand, "--certificate-authority", f"{state}/ca.crt"],
        [*by_hand, "--insecure-skip-tls-verify", "--request-timeout=9"],
    ):
        shown = team.tranche("top", *flags).stdout
        assert re.search(r"mine .* - +- +2Gi", shown) and "tranche-observer" in shown
        assert (
            "lacks no GPU memory. It has 2Gi of GPU-" in team.tranche("why", "mine", *flags).stdout
        )
        assert "forbidden" in team.tranche("top", "-A", *flags, check=False).stderr
    for flags, why in (
        (by_hand, "cannot reach https://10.200.0.1: invalid peer certificate"),
        (["--context=nope"], "nope"),
        (["--kubeconfig=/nowhere"], "/nowhere"),
    ):
        assert why in team.tranche("top", *flags, check=False).stderr


def test_why_a_pod_waits(team):
    team.apply(quota("team", "100Gi"), pod("big", "70Gi"))
    team.held("big")
    cases = {
        "card": (pod("card", "25Gi"), "most free on one card is 24Gi", "gpu-memory: 24Gi, or less"),
        "quota": (
            pod("quota", "20Gi", annotations=ours(gpus="2")),
            "quota team has 30Gi left",
            "kubectl edit gpumemoryquota team",
        ),
        "model": (
            pod("model", "1Gi", annotations=ours(gpu_model="T4")),
            "no card on offer has",
            "Change tranche.dev/gpu-model",
        ),
        "node": (
            pod("node", "1Gi", node="nowhere"),
            "node affinity/selector",
            "GPU memory is not in its way",
        ),
        "gate": (
            pod("gate", "1Gi", schedulingGates=[{"name": "a.b/c"}]),
            "gate a.b/c",
            "must remove it",
        ),
        "plain": (pod("plain"), "has no share", "tranche.dev/gpu-memory: 4Gi"),
    }
    team.apply(*(each for each, *_ in cases.values()))
    for name, (_, cause, fix) in cases.items():
        assert fix in team.why(name, cause)
    for spelling in (["pod/card"], ["pod", "Card "], [f"{team.name}/card"]):
        assert team.tranche("why", *spelling).stdout.startswith(
            "card is waiting: the pod needs 25Gi"
        )
    assert "did you mean card?" in team.tranche("why", "crad", check=False).stderr
    assert "is not a Kubernetes name" in team.tranche("why", "a,b=\x1b", check=False).stderr


def test_a_pod_that_hits_its_limit_gets_an_event_and_the_advice_works(team):
    pooled = "import time, tranche\ntry: tranche.empty(3 << 30)\nexcept tranche.OutOfMemoryError: time.sleep(999)"
    team.apply(
        pod("greedy", "4Gi", containers=[GREEDY]),
        pod("brief", "1Gi", "2Gi", restartPolicy="Never"),
        python_pod("pooled", pooled),
    )
    team.event("pooled", "has hit its GPU memory limit, now 2Gi")
    team.event("greedy", "has hit its GPU memory limit, now 4Gi")
    said = team.why(
        "greedy", "2 times. The limit is 4Gi, and the last time it was refused 6Gi more"
    )
    team.kubectl(*re.search(r"kubectl (annotate .*=7Gi)", said)[1].split())
    assert "use less" not in team.why("greedy", "that request would now fit")
    assert "held 5120" in team.run_in("greedy", "timeout", "1", "gpu-hold", "5Gi").stdout
    assert (
        len(
            team.get(
                "events", "--field-selector=reason=GpuMemoryRefused,involvedObject.name=greedy"
            )["items"]
        )
        == 1
    )

    team.event("brief", "which takes a share of at least 2304Mi")
    team.kubectl("delete", "pod", "brief")
    said = team.why("brief", "refused 2Gi more")
    assert "Raise its tranche.dev/gpu-memory" in said and "brief has gone" in said


def test_why_a_pod_was_evicted(team, rival):
    rival.apply(pod("borrower", "80Gi"), unguarded_pod("cheat", "1Gi", "2Gi"))
    rival.held("borrower")
    assert "gets round the guard" in rival.why("cheat", "is not held by its limit: it holds")
    team.apply(quota("q", guaranteed="40Gi"), pod("owner", "40Gi"))
    until(lambda: not rival.pods())
    assert "`guaranteed`" in rival.why(
        "borrower", "was evicted because its GPU memory was borrowed"
    )
    rival.why("cheat", "was evicted for staying over its GPU memory: it holds")


def test_doctor_tries_every_part_and_says_what_to_change(kubernetes, team):
    said = team.tranche("doctor", "--node", "node2").stdout
    parts = ["cluster", "operator", "webhook", "scheduler", "agents", "driver", "runtime", "pod"]
    assert [*dict.fromkeys(re.findall(r"^ok +(\w+)", said, re.MULTILINE))] == parts, said
    assert "on node2, a pod of 1Gi saw a card of 1Gi" in said
    until(lambda: not any("doctor" in name for name in kubernetes.pods()))

    with settings(kubernetes, "operator.replicas=0", "node.driverRoot=/nowhere"):
        until(lambda: team.kubectl("get", "gpunodes").stdout.count("NoDriver") == 2)
        done = until(
            lambda: "FAIL  scheduler" in (it := team.tranche("doctor", check=False)).stdout and it
        )
        assert done.returncode == 1 and "FAIL  webhook" in done.stdout
        assert "Set operator.replicas" in done.stdout and "set node.driverRoot" in done.stdout


def alone(env, *arguments):
    env = {**env, "HOME": "/nowhere"}
    return subprocess.run(
        [TRANCHE, *arguments], env=env, capture_output=True, text=True, check=False
    )


def test_top_and_doctor_work_with_no_cluster(machine):
    script = (
        f"{BUILT}/gpu-hold 9Gi; {BUILT}/gpu-hold 1Gi & exec -a '\x1b[31mred' {BUILT}/gpu-hold 2Gi"
    )
    with machine.start(
        "--memory", "8Gi", "--gpu", "0", "--", "bash", "-c", script, start_new_session=True
    ) as running:
        try:
            assert running.stdout.readline() and running.stdout.readline()
            (pool,) = json.loads(alone(machine.env, "top", "-o", "JSON").stdout)["pools"]
            assert (pool["limitBytes"], pool["refusals"]) == (8 * GIB, 1)
            assert 3 * GIB < pool["usedBytes"] <= pool["peakBytes"] < 3.5 * GIB
            table = alone(machine.env, "top").stdout
            assert "[31mred 2Gi" in table and "\x1b" not in table
            assert "a process was stopped at" in (done := alone(machine.env, "doctor")).stdout
            assert done.returncode == 0
        finally:
            os.killpg(running.pid, 15)


def test_a_request_for_which_the_allocator_makes_room_is_no_refusal(machine):
    program = "import gpu.commands as it; it.count_with_the_allocator()"
    done = machine.run("--memory=4Gi", "--", sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr


def test_with_no_cluster_and_no_driver_each_says_so():
    env = {"LD_LIBRARY_PATH": str(ROOT)}
    if (
        subprocess.run(
            [sys.executable, "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"],
            capture_output=True,
            check=False,
        ).returncode
        == 0
    ):
        pytest.skip("this machine has a driver")
    assert re.search("no cluster is set up.*nvidia-smi", alone(env, "top").stderr)
    assert "no cluster is set up" in alone(env, "why", "p").stderr
    assert (done := alone(env, "doctor")).returncode == 1 and "FAIL  driver" in done.stdout


def test_completions():
    def offered(*words):
        script = f"""source <({TRANCHE} completions bash); COMP_WORDS=(tranche "$@"); COMP_CWORD=$#
            _tranche tranche "${{@: -1}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", script, "-", *words], text=True).split()

    assert offered("d") == ["doctor"] and offered("top", "--wa") == ["--watch"]
    assert offered("fi") == []
    assert all("doctor" in alone({}, "completions", shell).stdout for shell in ("zsh", "fish"))
