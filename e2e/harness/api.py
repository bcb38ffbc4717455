"""The local cluster's API server and pods, reached directly, for work too fine or too large for kubectl."""

import contextlib
import ctypes
import http.client
import json
import os
import re
import select
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ADDRESS = "10.200.0.1"
UNCHECKED = ssl._create_unverified_context()


def join_control_network(state=None):
    """Moves this thread, and those that it starts, onto the control host's network."""
    pid = Path(state or os.environ["CLUSTER_DIR"], "control/pid").read_text().strip()
    with open(f"/proc/{pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0


def connect(address, port, state=None, tls=True, timeout=60):
    """A connection from the control host, which any thread can then use."""
    if tls:
        connection = http.client.HTTPSConnection(address, port, timeout=timeout, context=UNCHECKED)
    else:
        connection = http.client.HTTPConnection(address, port, timeout=timeout)
    # A thread of its own, so that the caller stays on its network.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(join_control_network, state).result()
        thread.submit(connection.connect).result()
    connection.auto_open = False
    return connection


def counters(text, name):
    """The series of one Prometheus metric, each as its labels and its value."""
    series = re.findall(rf"^{name}(?:{{(.*)}})? (\S+)$", text, re.MULTILINE)
    return [
        (dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)) for labels, value in series
    ]


class Refused(Exception):
    def __init__(self, status, text):
        super().__init__(text)
        self.status = status


class Api:
    """A client with the administrator's rights."""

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
        try:
            connection = getattr(self.local, "connection", None)
            # An idle connection is readable only once the API server has closed it.
            if not connection or not connection.sock or is_readable(connection.sock):
                connection = self.local.connection = connect(ADDRESS, 443, self.state)
            return self.send(connection, method, path, body).read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            self.local.connection = None
            raise Refused(0, f"{method} {path}: {error}") from error

    def read(self, path):
        return json.loads(self.call("GET", path))

    def changes(self, path):
        """Yields all of the objects by UID, and those that have just changed, through any outage."""
        while self.state.exists():
            try:
                listed = self.read(path)
                known = {each["metadata"]["uid"]: each for each in listed["items"]}
                yield known, listed["items"]
                version = listed["metadata"]["resourceVersion"]
                since = f"{path}&watch=1&timeoutSeconds=30&resourceVersion={version}"
                with contextlib.closing(connect(ADDRESS, 443, self.state)) as connection:
                    for event in map(json.loads, self.send(connection, "GET", since)):
                        if event["type"] == "ERROR":
                            break
                        known[uid := event["object"]["metadata"]["uid"]] = event["object"]
                        if event["type"] == "DELETED":
                            del known[uid]
                        yield known, [event["object"]] if uid in known else []
            except (Refused, OSError, http.client.HTTPException, ValueError):
                time.sleep(0.2)

    def follow(self, path):
        """Yields all of the objects by UID, after each change to any, through any outage."""
        return (known for known, _ in self.changes(path))


def is_readable(socket):
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(0))
