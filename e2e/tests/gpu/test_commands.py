"""top, why and doctor on a real card, with and without a cluster, and the agent's hold on the driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.api import counters
from harness.cluster import AGENT, pod, process_of, quota, scrape
from harness.frameworks import framework_pod, report_of
from support import BUILT, GIB, TRANCHE, until


def test_top_and_doctor_with_no_cluster():
    def tranche(*arguments):
        return subprocess.check_output([TRANCHE, *arguments, "--local"], text=True)

    script = f"{BUILT}/gpu-hold 9Gi; exec {BUILT}/gpu-hold 2Gi"
    command = [TRANCHE, "run", "--memory=8Gi", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        try:
            assert running.stdout.readline()
            print(tranche("top"), tranche("doctor"), sep="\n")
            (pool,) = json.loads(tranche("top", "-o", "json"))["pools"]
            assert (
                pool["limitBytes"] == 8 * GIB
                and pool["usedBytes"] > 2 * GIB
                and pool["refusals"] == 1
            )
        finally:
            running.terminate()


def test_a_refusal_is_counted_even_if_the_allocator_then_makes_room():
    program = "from gpu import commands; commands.count_with_the_allocator()"
    subprocess.run(
        [TRANCHE, "run", "--memory=4Gi", "--", sys.executable, "-c", program], check=True
    )


def test_top_why_and_doctor_on_a_cluster(needs, team, image):
    needs("torch")
    print(team.tranche("doctor").stdout)
    team.apply(quota("team", "40Gi", guaranteed="16Gi"), pod("notebook", "20Gi", "2Gi"))
    team.apply(
        framework_pod("torch", "4Gi", image),
        pod("server", "25%", "9Gi"),
        pod("embed", "12Gi", "9Gi"),
    )
    report_of(team, "torch")
    print(team.event("torch", "has hit its GPU memory limit"))
    print(team.why("torch", "has hit its limit"), team.why("server", 'quota "team" has'), sep="\n")
    until(lambda: "server" in (shown := team.tranche("top").stdout) and " - " not in shown)
    until(lambda: int(team.get("gmq", "team")["status"]["used"].rstrip("GMi")) > 12_000)
    print(team.tranche("top", "--suggest-after=1s").stdout)


def test_a_programs_fault_withdraws_no_card(kubernetes, team):
    subprocess.run(
        [sys.executable, "-c", "from gpu import commands; commands.write_out_of_bounds()"],
        check=True,
    )
    errors = until(lambda: counters(scrape(kubernetes), "tranche_card_xid_errors_total"))
    assert "withheld" not in team.get("gpunode", "node1")["status"]
    print(f"a program's fault raised XID {errors[0][0]['xid']}, and withdrew nothing")


def test_the_agent_lets_go_of_the_driver_during_maintenance(kubernetes, team):
    team.apply(pod("before", "1Gi"))
    team.held("before")
    (agent,) = kubernetes.pods("-l", AGENT).values()
    folder = Path(f"/proc/{process_of(agent)}")

    def held():
        files = [os.path.realpath(file) for file in (folder / "fd").iterdir()]
        return {file for file in files + (folder / "maps").read_text().split() if "nvidia" in file}

    print(f"the agent holds {sorted(held())}")
    assert held()
    team.kubectl("annotate", "node", "node1", "tranche.dev/maintenance=true")
    until(lambda: not held())
    team.kubectl("annotate", "node", "node1", "tranche.dev/maintenance-")
    team.apply(pod("after", "1Gi"))
    assert team.held("after") == (1, 1024) and team.phase("before") == "Running"
