"""The local cluster's API server and pods, reached directly, for work too fine or too large for kubectl."""

import ctypes
import http.client
import json
import os
import re
import ssl
import threading
import time
from pathlib import Path

ADDRESS = "10.200.0.1"
UNCHECKED = ssl._create_unverified_context()


def join_control_network():
    """Moves this thread, and those that it starts, onto the control host's network."""
    pid = Path(os.environ["CLUSTER_DIR"], "control/pid").read_text().strip()
    with open(f"/proc/{pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0


def counters(text, name):
    """The series of one Prometheus metric, each as its labels and its value."""
    series = re.findall(rf"^{name}(?:{{(.*)}})? (\S+)$", text, re.MULTILINE)
    return [(dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(it)) for labels, it in series]


class Refused(Exception):
    def __init__(self, status, text):
        super().__init__(text)
        self.status = status


class Api:
    """It must be used on the control host's network."""

    def __init__(self, state=None):
        self.state, self.local = Path(state or os.environ["CLUSTER_DIR"]), threading.local()
        self.admin = json.loads((self.state / "admin.conf").read_text())

    def send(self, connection, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        token = self.admin["users"][0]["user"]["token"]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
        connection.request(method, path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        if answer.status >= 300:
            raise Refused(answer.status, f"{method} {path}: {answer.read().decode()}")
        return answer

    def call(self, method, path, body=None):
        # The API server closes a connection that has been idle.
        if time.monotonic() > getattr(self.local, "fresh_until", 0):
            self.local.fresh_until = time.monotonic() + 30
            self.local.connection = http.client.HTTPSConnection(ADDRESS, context=UNCHECKED)
        try:
            return self.send(self.local.connection, method, path, body).read().decode()
        except (OSError, http.client.HTTPException) as error:
            self.local.fresh_until = 0
            raise Refused(0, f"{method} {path}: {error}") from error

    def follow(self, path):
        """Yields all of the objects by UID, after each change to any, through any outage."""
        while True:
            try:
                listed = json.loads(self.call("GET", path))
                known = {it["metadata"]["uid"]: it for it in listed["items"]}
                yield known
                since = f"{path}&watch=1&resourceVersion={listed['metadata']['resourceVersion']}"
                connection = http.client.HTTPSConnection(ADDRESS, context=UNCHECKED)
                for event in map(json.loads, self.send(connection, "GET", since)):
                    if event["type"] == "ERROR":
                        break
                    known[uid := event["object"]["metadata"]["uid"]] = event["object"]
                    if event["type"] == "DELETED":
                        del known[uid]
                    yield known
            except (Refused, OSError, http.client.HTTPException, json.JSONDecodeError):
                time.sleep(0.2)
