"""The killing."""

import contextlib
import threading
from collections import Counter

from chaos.outcomes import has_ended, parking_state
from harness.api import Refused
from harness.cluster import AGENT, OPERATOR, cluster
from support import until

NODES = ["node1", "node2"]
PAUSE = (8, 30)


class NothingToKill(Exception):
    """It has yet to come back from an earlier fault."""


def kill(pod, name):
    """The first process of a container, behind the kubelet's back."""
    statuses = pod["status"].get("containerStatuses", [])
    running = [each for each in statuses if each["name"] == name and "running" in each["state"]]
    if not running:
        raise NothingToKill
    ctr = ["on", pod["spec"]["nodeName"], "ctr", "--namespace", "k8s.io", "tasks", "kill"]
    task = running[0]["containerID"].split("/")[-1]
    if cluster(*ctr, "--signal", "KILL", task, check=False).returncode != 0:
        raise NothingToKill


class Faults(threading.Thread):
    def __init__(self, system, random, watcher, with_reboots):
        super().__init__(daemon=True)
        self.system, self.random, self.watcher = system, random, watcher
        self.kinds = [self.agent, self.operator, self.kubelet, self.api_server]
        self.kinds += [self.node] if with_reboots else []
        self.done, self.made, self.missed = threading.Event(), Counter(), Counter()
        self.error = None

    def check(self):
        """Raises whatever has stopped the killing."""
        if self.error:
            raise self.error

    def has_made_each(self):
        return len(self.made) == len(self.kinds)

    def run(self):
        try:
            self.kill_until_done()
        except Exception as error:  # noqa: BLE001
            self.error = error

    def kill_until_done(self):
        while True:
            # Each round has every kind, so that a short run does too.
            for kind in self.random.sample(self.kinds, len(self.kinds)):
                which, pause = self.random.randrange(2), self.random.uniform(*PAUSE)
                self.replace_those_in_back_off()
                try:
                    kind(which)
                    self.made[kind.__name__] += 1
                except NothingToKill:
                    self.missed[kind.__name__] += 1
                if self.done.wait(pause):
                    return

    def replace_those_in_back_off(self):
        """The kubelet would wait for minutes before restarting what has been killed so often."""
        for name, pod in self.system.pods().items():
            statuses = pod["status"].get("containerStatuses", [])
            if any(
                each["restartCount"] > 1 or each["restartCount"] and not each["ready"]
                for each in statuses
            ):
                self.system.kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")

    def node_with_parked_pod(self):
        for pod in self.watcher.pods.values():
            if parking_state(pod) in ("Parked", "Waking") and not has_ended(pod):
                return pod["spec"]["nodeName"]
        return None

    def agent(self, which):
        """If it can be, that of a node whose pods are being parked and woken."""
        with contextlib.suppress(AssertionError):
            which = NODES.index(until(self.node_with_parked_pod, 10, pause=0.1))
        for pod in self.system.pods("-l", AGENT).values():
            if pod["spec"].get("nodeName") == NODES[which]:
                return kill(pod, "agent")
        raise NothingToKill

    def operator(self, which):
        """The leader, with or without its scheduler."""
        holder = self.system.get("lease", "tranche")["spec"].get("holderIdentity", "")
        pod = self.system.pods("-l", OPERATOR).get(holder.split("_")[0])
        if not pod:
            raise NothingToKill
        kill(pod, "operator")
        if which:
            with contextlib.suppress(NothingToKill):
                kill(pod, "scheduler")

    def kubelet(self, which):
        cluster("restart", NODES[which], "kubelet", "KILL")
        self.wait_for(f"{NODES[which]}'s kubelet", f"/api/v1/nodes/{NODES[which]}/proxy/healthz")

    def node(self, which):
        cluster("reboot", NODES[which])
        self.wait_for(f"{NODES[which]}'s kubelet", f"/api/v1/nodes/{NODES[which]}/proxy/healthz")

    def api_server(self, _):
        cluster("restart", "control", "kube-apiserver", "KILL")
        self.wait_for("the API server", "/readyz")

    def wait_for(self, program, path):
        """Nothing would start it again if it failed to start, and every pod would stand still."""

        def answers():
            with contextlib.suppress(Refused):
                return self.system.api.call("GET", path)

        try:
            until(answers, 120, pause=0.5)
        except AssertionError:
            raise AssertionError(f"{program} did not come back; see its log") from None
