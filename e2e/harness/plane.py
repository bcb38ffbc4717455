"""A control plane with no kubelets, and the shipped operator run beside it as plain processes."""

import http.client
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from harness.api import ADDRESS, UNCHECKED, Api, counters
from support import CHART, TRANCHE, until

NAMESPACE = "tranche-system"


def run(*command, stdin=None):
    return subprocess.run(
        command, input=stdin, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


class Plane(Api):
    """It must be made on the control host of the cluster in `state`."""

    def __init__(self, state):
        super().__init__(state)
        self.processes = {}

    def each(self, work, items):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, items))

    def install(self, teams):
        """The chart, less its pods. Nothing then looks after nodes, so none is ever marked lost."""
        values = ["operator.replicas=0", "node.nodeSelector.none=none", "scheduler.qps=100000"]
        flags = ["--namespace", NAMESPACE, "--create-namespace", "--set", ",".join(values)]
        run("helm", "install", "tranche", CHART, *flags)
        for team in teams:
            run("kubectl", "create", "namespace", team)
            run("kubectl", "-n", team, "wait", "--for=create", "serviceaccount/default")
        for program in ("kube-controller-manager", "kube-scheduler"):
            os.kill(int((self.state / f"control/{program}.pid").read_text()), signal.SIGKILL)
        service = {"name": "here", "labels": {"kubernetes.io/service-name": "tranche"}}
        where = {
            "endpoints": [{"addresses": [ADDRESS]}],
            "ports": [{"name": "https", "port": 9000}],
        }
        slices = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
        self.call("POST", slices, {"metadata": service, "addressType": "IPv4", **where})

        token = run("kubectl", "-n", NAMESPACE, "create", "token", "tranche-operator").strip()
        account = json.loads(json.dumps(self.admin))
        account["users"][0]["user"]["token"] = token
        account["contexts"][0]["context"]["namespace"] = NAMESPACE
        (self.state / "operator.conf").write_text(json.dumps(account))

    def start(self, name, *command):
        env = {**os.environ, "KUBECONFIG": str(self.state / "operator.conf")}
        with open(self.state / f"{name}.log", "a") as log:
            self.processes[name] = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def stop(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes.pop(name).wait()

    def start_operator(self, number):
        ports = {"webhook": 9000, "extender": 9100, "health": 9200}
        flags = [f"--{it}-address=0.0.0.0:{port + number}" for it, port in ports.items()]
        self.start(f"operator{number}", TRANCHE, "operator", f"--identity=host{number}", *flags)

    def terms(self, number):
        """How many times an operator has taken office."""
        return (self.state / f"operator{number}.log").read_text().count('"leading"')

    def start_scheduler(self, number, elected):
        """With the chart's settings, and a second profile for plain pods."""
        config = json.loads(
            self.call("GET", f"/api/v1/namespaces/{NAMESPACE}/configmaps/tranche-scheduler")
        )
        text = config["data"]["scheduler.yaml"]
        for old, new in {
            "leaderElect: true": f"leaderElect: {json.dumps(elected)}",
            "clientConnection: {": f"clientConnection: {{kubeconfig: {self.state}/operator.conf, ",
            "profiles:": "profiles:\n  - schedulerName: plain",
            ":8888": f":{9100 + number}",
        }.items():
            assert old in text
            text = text.replace(old, new)
        (path := self.state / f"scheduler{number}.yaml").write_text(text)
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{number} && exec "$@"', "-"]
        flags = [f"--secure-port={9300 + number}", "--authorization-always-allow-paths=/metrics"]
        self.start(f"scheduler{number}", *named, "kube-scheduler", f"--config={path}", *flags)
        until(lambda: self.bound(number) is not None)

    def bound(self, number):
        """How many pods a scheduler has bound, once it answers."""
        connection = http.client.HTTPSConnection("127.0.0.1", 9300 + number, context=UNCHECKED)
        try:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        except OSError:
            return None
        attempts = counters(text, "scheduler_schedule_attempts_total")
        return sum(count for labels, count in attempts if labels["result"] == "scheduled")

    def peak_memory(self, name):
        with open(f"/proc/{self.processes[name].pid}/status") as status:
            return int(re.search(r"VmHWM:\s*(\d+) kB", status.read())[1]) << 10
