"""One node of the local cluster: its simulated driver, its agent, and what its GpuNode says."""

import contextlib
import os
import re
from pathlib import Path

from harness.cluster import AGENT, cluster, metrics_of, ours, pod, process_of
from support import ROOT, until

DRIVER = "/run/nvidia/driver"
STATE = "/var/lib/tranche"


class Node:
    def __init__(self, system, name="node1"):
        self.system, self.name = system, name
        self.selection = ["-l", AGENT, f"--field-selector=spec.nodeName={name}"]
        self.cards = [card["uuid"] for card in self.status().get("cards", [])]

    def shell(self, script, *arguments):
        return cluster("on", self.name, "sh", "-c", script, "-", *arguments).stdout

    def status(self):
        return self.system.get("gpunode", self.name)["status"]

    def agent(self):
        (agent,) = self.system.pods(*self.selection).values()
        return agent

    def metric(self, name, **labels):
        """The sum of the agent's series that have these labels."""
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        lines = re.findall(
            rf"^tranche_{name}{{(.*)}} (\S+)$", metrics_of(self.agent()), re.MULTILINE
        )
        return sum(float(value) for found, value in lines if all(it in found for it in wanted))

    def tell_nvml(self, *faults):
        file = f"{DRIVER}/usr/lib/x86_64-linux-gnu/faults"
        self.shell(f'printf "%s\\n" "$@" >{DRIVER}/new && mv {DRIVER}/new {file}', *faults)

    def install_driver(self, version, cards=(24576, 24576)):
        install = [ROOT / "e2e/simulate-gpus", f"{DRIVER}.new", *cards]
        cluster("on", self.name, *install, env={"DRIVER_VERSION": version})
        self.shell(f"rm -rf {DRIVER} && mv {DRIVER}.new {DRIVER}")

    def pod_on_card(self, name, number):
        return pod(name, "20Gi", annotations=ours(gpu_uuids=self.cards[number]))

    def shows(self, reason="Ready", withheld=()):
        def find():
            status = self.status()
            found = (
                status["conditions"][0]["reason"],
                [(card["uuid"], card["reason"]) for card in status.get("withheld", [])],
            )
            return (
                status
                if found == (reason, [(self.cards[i], why) for i, why in withheld])
                else print(found)
            )

        return until(find)

    def holds_the_driver(self):
        folder = Path(f"/proc/{process_of(self.agent())}")
        files = [(folder / "maps").read_text()]
        for descriptor in (folder / "fd").iterdir():
            with contextlib.suppress(OSError):
                files.append(os.readlink(descriptor))
        return any("nvidia" in file for file in files)

    def kubectl(self, verb, *what):
        self.system.kubectl(verb, "node", self.name, *what, "--overwrite")

    def replace_agent(self):
        self.system.kubectl("delete", "pods", *self.selection)
        self.system.kubectl("rollout", "status", "daemonset/tranche-node", "--timeout=120s")
