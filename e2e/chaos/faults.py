"""The killing."""

import contextlib
import threading
from collections import Counter

from harness.cluster import AGENT, OPERATOR, cluster, send_signal

NODES = ["node1", "node2"]
PAUSE = (8, 30)


class Faults(threading.Thread):
    def __init__(self, system, random):
        super().__init__(daemon=True)
        self.system, self.random = system, random
        self.done, self.made = threading.Event(), Counter()

    def run(self):
        kinds = [self.agent, self.operator, self.kubelet, self.api_server]
        while True:
            # Each round has every kind, so that a short run does too.
            for kind in self.random.sample(kinds, len(kinds)):
                which, pause = self.random.randrange(2), self.random.uniform(*PAUSE)
                # The API server may still be away.
                with contextlib.suppress(AssertionError, KeyError, IndexError):
                    self.replace_those_in_back_off()
                    kind(which)
                    self.made[kind.__name__] += 1
                if self.done.wait(pause):
                    return

    def replace_those_in_back_off(self):
        """The kubelet would wait for minutes before restarting what has been killed so often."""
        for name, pod in self.system.pods().items():
            statuses = pod["status"].get("containerStatuses", [])
            if any(
                it["restartCount"] > 1 or it["restartCount"] and not it["ready"] for it in statuses
            ):
                self.system.kubectl("delete", "pod", name, "--wait=false")

    def agent(self, which):
        here = f"--field-selector=spec.nodeName={NODES[which]}"
        send_signal([*self.system.pods("-l", AGENT, here).values()][-1], "KILL", "agent")

    def operator(self, which):
        """The leader, with or without its scheduler."""
        holder = self.system.get("lease", "tranche")["spec"]["holderIdentity"].split("_")[0]
        pod = self.system.pods("-l", OPERATOR)[holder]
        send_signal(pod, "KILL", *["operator", "scheduler"][: which + 1])

    def kubelet(self, which):
        cluster("restart", NODES[which], "kubelet", "KILL")

    def api_server(self, _):
        cluster("restart", "control", "kube-apiserver", "KILL")
