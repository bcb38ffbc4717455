"""A control plane with no kubelets, and the shipped operator run beside it as plain processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

from harness.api import ADDRESS, Api, Refused, connect, counters
from harness.cluster import OURS, cluster, cluster_folder, keep_logs, pod
from harness.kubelets import Kubelets
from support import CHART, GIB, ROOT, TRANCHE, until

NAMESPACE = "tranche-system"
# Replica N listens on each of these plus N.
PORTS = {"webhook": 9000, "extender": 9100, "health": 9200}
SCHEDULER_PORT = 9300
DRA = "/apis/resource.k8s.io/v1"
ENDPOINTS = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"


@contextlib.contextmanager
def running_plane(name):
    with cluster_folder(name) as state:
        cluster("down")
        try:
            up = [ROOT / "e2e/harness/kubernetes/up.sh", state, ROOT / ".cache/tools/bin", "0"]
            subprocess.run(up, check=True)
            yield Plane(state)
        except BaseException:
            keep_logs(state)
            raise
        finally:
            cluster("down")


def card_uuid(node, index):
    return f"GPU-{zlib.crc32(f'{node} {index}'.encode()):08x}-0000-0000-0000-{index:012}"


def add_slots(plane, node):
    """As the node's agent would."""
    spec = {
        "driver": "tranche.dev",
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"slot-{number}"} for number in range(128)],
    }
    plane.call("POST", f"{DRA}/resourceslices", {"metadata": {"name": node}, "spec": spec})


class Plane(Api):
    """Replica N is the processes operatorN and schedulerN, whose host is named hostN."""

    def __init__(self, state):
        super().__init__(state)
        self.processes, self.kubelets = {}, Kubelets(self)
        self.nodes_as_reset = None

    def each(self, work, items):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, items))

    def helm_upgrade(self, *values):
        """The chart, less its pods."""
        values = ["operator.replicas=0", "node.nodeSelector.none=none", *values]
        command = ["helm", "upgrade", "--install", "--reset-values", "tranche", CHART]
        cluster(*command, "-n", NAMESPACE, "--create-namespace", *(f"--set={v}" for v in values))

    def install(self, *values):
        self.helm_upgrade(*values)
        token = cluster("kubectl", "-n", NAMESPACE, "create", "token", "tranche-operator")
        account = json.loads(json.dumps(self.admin))
        account["users"][0]["user"]["token"] = token.stdout.strip()
        account["contexts"][0]["context"]["namespace"] = NAMESPACE
        (self.state / "operator.conf").write_text(json.dumps(account))

    @contextlib.contextmanager
    def settings(self, *values, flags=()):
        """Runs the operator with these chart values, and with flags that the chart does not set."""
        try:
            self.helm_upgrade(*values)
            self.restart_operator(*flags)
            yield
        finally:
            self.helm_upgrade()
            self.restart_operator()

    def stop_controllers(self):
        """Kubernetes' own, whose work a benchmark must not count."""
        for program in ("kube-controller-manager", "kube-scheduler"):
            os.kill(int((self.state / f"control/{program}.pid").read_text()), signal.SIGKILL)

    def add_node(self, name, cards, model=None):
        """A node and its GpuNode, with cards of these sizes in GiB."""
        sizes = {"cpu": "96", "memory": "1Ti", "pods": "110"}
        sizes["tranche.dev/slices"] = str(4 * sum(cards))
        ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": ""}
        ready["lastTransitionTime"] = "2000-01-01T00:00:00Z"
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        status = {"capacity": sizes, "allocatable": sizes, "conditions": [ready]}
        self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        self.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        kind = {"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuNode"}
        self.call("POST", f"{OURS}/gpunodes", {**kind, "metadata": {"name": name}, "spec": {}})
        cards = [
            {
                "uuid": card_uuid(name, index),
                "model": model or f"Simulated {size}GB",
                "totalBytes": size * GIB,
                "capacityBytes": size * GIB,
            }
            for index, size in enumerate(cards)
        ]
        self.report(name, cards=cards, conditions=[ready], elasticMemory=True, compute=True)

    def report(self, node, **status):
        """Writes these fields of a GpuNode's status, as its agent would."""
        self.call("PATCH", f"{OURS}/gpunodes/{node}/status", {"status": status})

    def reset_nodes(self, nodes):
        """Makes the nodes anew, unless nothing has changed them."""
        paths = ("/api/v1/nodes", f"{OURS}/gpunodes")

        def versions():
            items = (each for path in paths for each in self.read(path)["items"])
            return [each["metadata"]["resourceVersion"] for each in items]

        self.kubelets.dead.clear()
        if versions() != self.nodes_as_reset:
            for path in paths:
                self.call("DELETE", path)
            for name, cards in nodes.items():
                self.add_node(name, cards)
            self.nodes_as_reset = versions()

    def start(self, name, *command):
        config = f"KUBECONFIG={self.state}/operator.conf"
        with open(self.state / f"{name}.log", "a") as log:
            command = [self.state / "on", "control", "env", config, *command]
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def stop(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes.pop(name).wait()
            with contextlib.suppress(Refused):
                self.call("DELETE", f"{ENDPOINTS}/{name}")

    def log(self, name):
        return (self.state / f"{name}.log").read_text()

    def start_operator(self, number, *flags):
        """With the arguments that the chart gives it. It returns once the webhook answers."""
        deployment = self.read(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/tranche-operator")
        arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        ours = [f"--{part}-address=0.0.0.0:{port + number}" for part, port in PORTS.items()]
        ours += [f"--identity=host{number}", *flags]
        replaced = {flag.split("=")[0] for flag in ours}
        arguments = [each for each in arguments if each.split("=")[0] not in replaced]
        self.start(f"operator{number}", TRANCHE, *arguments, *ours)
        until(lambda: self.page(PORTS["health"] + number, "/readyz") is not None, pause=0.05)

        labels = {"kubernetes.io/service-name": "tranche"}
        endpoint = {
            "metadata": {"name": f"operator{number}", "labels": labels},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [ADDRESS]}],
            "ports": [{"name": "https", "port": PORTS["webhook"] + number}],
        }
        self.call("POST", ENDPOINTS, endpoint)
        until(self.admits, pause=0.05)

    def admits(self):
        try:
            return self.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod("p", "1Gi"))
        except Refused as refusal:
            return "failed calling webhook" not in str(refusal)

    def restart_operator(self, *flags):
        """That of replica 0. Its scheduler keeps the Lease, so this takes about a second."""
        self.stop("operator0")
        self.start_operator(0, *flags)
        until(lambda: self.leader() is not None, pause=0.05)

    def start_scheduler(self, number, elected=True):
        """With the chart's settings, and a second profile for plain pods."""
        config = self.read(f"/api/v1/namespaces/{NAMESPACE}/configmaps/tranche-scheduler")
        text = config["data"]["scheduler.yaml"]
        for old, new in {
            "leaderElect: true": f"leaderElect: {json.dumps(elected)}",
            "clientConnection: {": f"clientConnection: {{kubeconfig: {self.state}/operator.conf, ",
            "profiles:": "profiles:\n  - schedulerName: plain",
            ":8888": f":{PORTS['extender'] + number}",
        }.items():
            assert old in text
            text = text.replace(old, new)
        (path := self.state / f"scheduler{number}.yaml").write_text(text)
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{number} && exec "$@"', "-"]
        flags = [f"--config={path}", f"--secure-port={SCHEDULER_PORT + number}"]
        flags.append("--authorization-always-allow-paths=/metrics,/livez")
        self.start(f"scheduler{number}", *named, "kube-scheduler", *flags)
        until(lambda: self.bound(number) is not None)

    def start_stock_scheduler(self, name):
        """A kube-scheduler that knows nothing of Tranche, for the pods that name it."""
        (self.state / "stock.conf").write_text(json.dumps(self.admin))
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": f"{self.state}/stock.conf"},
            "profiles": [{"schedulerName": name}],
        }
        (path := self.state / "stock.yaml").write_text(json.dumps(config))
        self.start("stock", "kube-scheduler", f"--config={path}", "--secure-port=0")

    def start_replica(self, number):
        self.start_operator(number)
        self.start_scheduler(number)
        until(lambda: self.leader() is not None, pause=0.05)

    def reset_replicas(self):
        """Leaves replica 0 alone running, as the leader."""
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)
        alive = {name for name, process in self.processes.items() if process.poll() is None}
        if not (alive == set(self.processes) == {"operator0", "scheduler0"} and self.leader() == 0):
            self.stop(*self.processes)
            self.call("PATCH", f"{LEASES}/tranche", {"spec": {"holderIdentity": ""}})
            self.start_replica(0)

    def leader(self):
        """The number of a replica that says that it places pods, if any does."""
        for name in self.processes:
            if name.startswith("operator"):
                number = int(name.removeprefix("operator"))
                if re.search(r"(?m)^tranche_leader 1", self.metrics(number) or ""):
                    return number
        return None

    def terms(self, number):
        """How many times an operator has taken office."""
        return self.log(f"operator{number}").count('"leading"')

    def page(self, port, path, tls=False):
        """What a port of the control host answers, or None."""
        try:
            with contextlib.closing(connect("127.0.0.1", port, self.state, tls, 5)) as connection:
                connection.request("GET", path)
                answer = connection.getresponse()
                return answer.read().decode() if answer.status == 200 else None
        except OSError:
            return None

    def metrics(self, number=0):
        return self.page(PORTS["health"] + number, "/metrics")

    def bound(self, number):
        """How many pods a scheduler has bound, once it answers."""
        text = self.page(SCHEDULER_PORT + number, "/metrics", tls=True)
        if text is None:
            return None
        attempts = counters(text, "scheduler_schedule_attempts_total")
        return sum(count for labels, count in attempts if labels["result"] == "scheduled")

    def peak_memory(self, name):
        with open(f"/proc/{self.processes[name].pid}/status") as status:
            return int(re.search(r"VmHWM:\s*(\d+) kB", status.read())[1]) << 10
