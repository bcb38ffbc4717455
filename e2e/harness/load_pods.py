"""Pods on a real card that run `gpu/compute_load.py`."""

import contextlib
import re
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness.cluster import Namespace, metrics_of, ours
from harness.frameworks import framework_pod
from harness.loads import PROGRAM, SETTLING, Load, measure
from harness.node import Node
from support import ROOT, until


class LoadPods(contextlib.ExitStack):
    """Pods that each have a load, which is idle until it is measured."""

    def __init__(self, kubernetes, image):
        super().__init__()
        # An earlier test's namespace may still be there, and its counters stay for an hour.
        self.team = Namespace(f"loads-{secrets.token_hex(4)}").create()
        self.image, self.loads = image, {}
        self.agent = Node(kubernetes).agent()
        self.callback(until, lambda: not self.team.pods())
        self.callback(self.team.delete)

    def start(self, name, processes=1, **annotations):
        pod = framework_pod(name, "6Gi", self.image, annotations=ours(**annotations))
        pod["spec"]["containers"][0] |= {"command": ["sleep", "1d"]}
        self.team.apply(pod)
        until(lambda: self.team.phase(name) == "Running")
        execute = [ROOT / "e2e/cluster", "kubectl", "-n", self.team.name, "exec", "-i", name, "--"]
        load = Load([*execute, sys.executable, PROGRAM, str(processes)])
        self.loads[name] = self.enter_context(load)
        self.callback(load.kill)

    def measure(self, seconds=2.1, **kinds):
        return measure(*((self.loads[name], kind) for name, kind in kinds.items()), seconds=seconds)

    @contextlib.contextmanager
    def annotated(self, key, **values):
        """Changes running pods."""

        def patch(name, value):
            change = {"metadata": {"annotations": ours(**{key: value})}}
            self.team.api.call("PATCH", f"{self.team.path}/pods/{name}", change)

        for name, value in values.items():
            patch(name, str(value))
        time.sleep(0.5)
        try:
            yield
        finally:
            for name in values:
                patch(name, None)

    def counted(self):
        """Waits for the counters of GPU time to move. Gives the time, and each pod's seconds."""

        def read():
            labels = rf'namespace="{self.team.name}".*workload="(?:[^"]*/)?(\w+)"'
            pattern = rf"^tranche_gpu_seconds_total{{.*{labels}.*}} (.*)"
            found = re.findall(pattern, metrics_of(self.agent), re.MULTILINE)
            return {name: float(seconds) for name, seconds in found}

        before = read()
        seconds = until(lambda: (now := read()) != before and now, 5, 0.02)
        return time.monotonic(), seconds

    def estimated(self, seconds, **kinds):
        """Gives the loads' figures, and each pod's part of the time by the counters."""
        with ThreadPoolExecutor() as threads:
            figures = threads.submit(self.measure, seconds + 4, **kinds)
            time.sleep(SETTLING + 2)
            began, before = self.counted()
            time.sleep(seconds - 2.5)
            ended, after = self.counted()
        parts = [(after.get(name, 0) - before.get(name, 0)) / (ended - began) for name in kinds]
        return figures.result(), parts
