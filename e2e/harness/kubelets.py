"""What kubelets write of pods, for nodes that are only objects."""

import contextlib
import threading

from harness.api import Refused

# A pod with this label takes its whole grace period to go.
SLOW_TO_EXIT = "example.com/slow-to-exit"


def path_of(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


class Kubelets(threading.Thread):
    """Each pod that has a node is Running and Ready at once, and goes as soon as it is deleted."""

    def __init__(self, api):
        super().__init__(daemon=True)
        self.api, self.leaving = api, set()
        # Nothing happens to the pods of the nodes that are named here.
        self.dead = set()

    def run(self):
        for _, changed in self.api.changes("/api/v1/pods?fieldSelector=spec.nodeName!="):
            for pod in changed:
                if pod["spec"]["nodeName"] not in self.dead:
                    self.sync(pod)

    def sync(self, pod):
        metadata = pod["metadata"]
        if "deletionTimestamp" not in metadata:
            if pod["status"]["phase"] == "Pending":
                # The pod may have changed or gone, which the watch will tell.
                with contextlib.suppress(Refused):
                    self.set_phase(pod, "Running")
        elif SLOW_TO_EXIT not in metadata.get("labels", {}):
            self.remove(pod)
        elif metadata["uid"] not in self.leaving:
            self.leaving.add(metadata["uid"])
            timer = threading.Timer(metadata["deletionGracePeriodSeconds"], self.remove, [pod])
            timer.daemon = True
            timer.start()

    def set_phase(self, pod, phase):
        """With Succeeded or Failed, this ends a pod."""
        others = [each for each in pod["status"].get("conditions", []) if each["type"] != "Ready"]
        ready = {"type": "Ready", "status": str(phase == "Running")}
        patch = {"status": {"phase": phase, "conditions": [*others, ready]}}
        if phase == "Running":
            patch["metadata"] = {"resourceVersion": pod["metadata"]["resourceVersion"]}
        self.api.call("PATCH", f"{path_of(pod)}/status", patch)

    def remove(self, pod):
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        with contextlib.suppress(Refused):
            self.api.call("DELETE", path_of(pod), options)
