"""Checks every state of the pods that the API server shows."""

import threading
import time
from collections import Counter, defaultdict
from datetime import datetime

from chaos.outcomes import has_ended, limits, outcome, parking_state
from harness.cluster import booked


def is_overdue(pod):
    """Whether it should have gone by now, so that it counts on its card but not against a quota."""
    metadata = pod["metadata"]
    if "deletionTimestamp" not in metadata:
        return False
    deadline = datetime.fromisoformat(metadata["deletionTimestamp"]).timestamp()
    return time.time() >= deadline + metadata["deletionGracePeriodSeconds"]


class PodWatcher(threading.Thread):
    def __init__(self, api, cards, quotas):
        super().__init__(daemon=True)
        self.api, self.bounds, self.teams = api, {**cards, **quotas}, quotas
        self.pods, self.outcomes, self.breaches = {}, {}, set()
        self.states, self.fullest = 0, Counter()
        self.parked = set()
        self.placed, self.heard = defaultdict(set), time.monotonic()

    def silence(self):
        return time.monotonic() - self.heard

    def run(self):
        for known in self.api.follow("/api/v1/pods?labelSelector=chaos"):
            self.heard = time.monotonic()
            self.check([pod for pod in known.values() if not has_ended(pod)])
            now = {pod["metadata"]["name"]: pod for pod in known.values()}
            for name, pod in (self.pods | now).items():
                self.placed[name] |= limits(pod)
                if parking_state(pod) in ("Parked", "Waking", "NoRoom"):
                    self.parked.add(name)
                if has_ended(pod) or name not in now:
                    self.outcomes.setdefault(name, outcome(pod, self.placed[name]))
            self.pods = now

    def check(self, live):
        self.states += 1
        taken = booked(live)
        charged = [pod for pod in live if not is_overdue(pod)]
        for team in self.teams:
            taken[team] = booked(
                pod for pod in charged if pod["metadata"]["namespace"] == team
            ).total()
        for what, size in taken.items():
            self.fullest[what] = max(self.fullest[what], size / self.bounds[what])
            if size > self.bounds[what]:
                self.breaches.add(f"{what} had {size} booked of {self.bounds[what]}")
        for pod in live:
            for each in pod["status"].get("conditions", []):
                if (each["type"], each["status"]) == ("tranche.dev/GpuMemoryLimited", "False"):
                    self.breaches.add(
                        f"the audit says of {pod['metadata']['name']}: {each['message']}"
                    )
