"""top, why and doctor on a real card, with and without a cluster, and the agent's hold on the driver."""

import json
import os
import subprocess
import sys
from ctypes import byref, c_void_p
from pathlib import Path

from gpu.pods import framework_pod, report_of
from harness.api import counters
from harness.cluster import AGENT, Namespace, pod, process_of, quota, running_cluster, scrape
from support import BUILT, GIB, TRANCHE, until
from support.cuda import Cuda

WILD_WRITE = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry wild() { .reg .b64 a; .reg .b32 v; mov.u64 a, 4096; mov.u32 v, 1; st.global.u32 [a], v; ret; }"""


def write_out_of_bounds():

    cuda, module, kernel = Cuda(), c_void_p(), c_void_p()
    cuda.must("cuModuleLoadData", byref(module), WILD_WRITE)
    cuda.must("cuModuleGetFunction", byref(kernel), module, b"wild")
    cuda.must("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    assert cuda.api.cuCtxSynchronize() != 0


def with_no_cluster():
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


def count_with_the_allocator():
    """A request for which the pool makes room is no refusal. One for which it cannot is one."""
    import tranche

    def refusals():
        shown = subprocess.check_output([TRANCHE, "top", "--local", "-o", "json"])
        return max(it["refusals"] or 0 for it in json.loads(shown)["pools"])

    tranche.empty(3 * GIB)
    cuda = Cuda()
    assert cuda.alloc(3 * GIB) and refusals() == 0
    assert not cuda.alloc(3 * GIB) and refusals() == 1


def main():
    with_no_cluster()
    program = "import gpu.commands as it; it.count_with_the_allocator()"
    subprocess.run(
        [TRANCHE, "run", "--memory=4Gi", "--", sys.executable, "-c", program], check=True
    )
    with running_cluster("real"):
        system, team = Namespace("tranche-system"), Namespace("vision").create()
        print(team.tranche("doctor").stdout)
        team.apply(quota("team", "40Gi", guaranteed="16Gi"), pod("notebook", "20Gi", "2Gi"))
        team.apply(
            framework_pod("torch", "4Gi"), pod("server", "25%", "9Gi"), pod("embed", "12Gi", "9Gi")
        )
        report_of(team, "torch")
        print(team.event("torch", "has hit its GPU memory limit"))
        print(
            team.why("torch", "has hit its limit"), team.why("server", "quota team has"), sep="\n"
        )
        until(lambda: "server" in (shown := team.tranche("top").stdout) and " - " not in shown)
        until(lambda: int(team.get("gmq", "team")["status"]["used"].rstrip("GMi")) > 12_000)
        print(team.tranche("top", "--suggest-after=1s").stdout)

        subprocess.run(
            [sys.executable, "-c", "import gpu.commands as it; it.write_out_of_bounds()"],
            check=True,
        )
        errors = until(lambda: counters(scrape(system), "tranche_card_xid_errors_total"))
        assert "withheld" not in team.get("gpunode", "node1")["status"]
        print(f"a program's fault raised XID {errors[0][0]['xid']}, and withdrew nothing")

        (agent,) = system.pods("-l", AGENT).values()
        folder = Path(f"/proc/{process_of(agent)}")

        def held():
            files = [os.path.realpath(it) for it in (folder / "fd").iterdir()]
            return {it for it in files + (folder / "maps").read_text().split() if "nvidia" in it}

        print(f"the agent holds {sorted(held())}")
        assert held()
        team.kubectl("annotate", "node", "node1", "tranche.dev/maintenance=true")
        until(lambda: not held())
        team.kubectl("annotate", "node", "node1", "tranche.dev/maintenance-")
        team.apply(pod("after", "1Gi"))
        assert team.held("after") == (1, 1024) and team.phase("torch") == "Running"
        print("it held none of the driver during maintenance, and served a pod afterwards")
        team.kubectl("delete", "namespace", team.name)
