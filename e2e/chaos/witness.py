"""Checks every state of the pods that the API server shows."""

import re
import threading
from collections import Counter

from harness.cluster import booked

UNLIMITED = 42


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def outcome(pod):
    status = pod["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    ends = [it["state"]["terminated"] for it in statuses if "terminated" in it["state"]]
    if wrong := [it for it in ends if it["exitCode"] == UNLIMITED]:
        return f"UNLIMITED: {wrong[0].get('message')}"
    if any(it.get("reason") == "EvictionByEvictionAPI" for it in status.get("conditions", [])):
        return "evicted for a guarantee"
    if not has_ended(pod):
        return "vanished"
    if status["phase"] == "Succeeded":
        return "ran under its limit"
    why = f"{status.get('reason', '')} {status.get('message', '')}".strip()
    why = why or ", ".join(f"{it.get('reason')} {it.get('message', '')}" for it in ends)
    return f"failed by the kubelet: {re.sub(r'[0-9]+', 'N', why)[:200]}"


class Witness(threading.Thread):
    def __init__(self, api, cards, quotas):
        super().__init__(daemon=True)
        self.api, self.bounds, self.teams = api, {**cards, **quotas}, quotas
        self.pods, self.outcomes, self.breaches = {}, {}, set()
        self.states, self.fullest = 0, Counter()

    def run(self):
        for known in self.api.follow("/api/v1/pods?labelSelector=chaos"):
            self.check([pod for pod in known.values() if not has_ended(pod)])
            now = {pod["metadata"]["name"]: pod for pod in known.values()}
            for name, pod in (self.pods | now).items():
                if has_ended(pod) or name not in now:
                    self.outcomes.setdefault(name, outcome(pod))
            self.pods = now

    def check(self, live):
        self.states += 1
        taken = booked(live)
        for team in self.teams:
            taken[team] = booked(it for it in live if it["metadata"]["namespace"] == team).total()
        for what, size in taken.items():
            self.fullest[what] = max(self.fullest[what], size / self.bounds[what])
            if size > self.bounds[what]:
                self.breaches.add(f"{what} had {size} booked of {self.bounds[what]}")
