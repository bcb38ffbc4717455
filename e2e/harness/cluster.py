"""The local cluster, used as a person would use it: through kubectl and helm."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import urlencode

from harness.api import Api, Refused
from support import CHART, MIB, ROOT, TRANCHE, until

IMAGE = "localhost/gpu-hold:test"
OPERATOR = "app.kubernetes.io/component=operator"
AGENT = "app.kubernetes.io/component=node"
OURS = "/apis/tranche.dev/v1alpha1"
SIZE = "tranche.dev/gpu-memory"
LIMIT = "tranche.dev/gpu-memory-limit"
PARK_AFTER = "tranche.dev/park-after"
PARKED = "tranche.dev/GpuMemoryParked"


def cluster(*args, stdin=None, check=True, env=None):
    done = subprocess.run(
        [ROOT / "e2e/cluster", *map(str, args)],
        input=stdin,
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, **(env or {})},
    )
    assert not check or done.returncode == 0, f"{args}: {done.stdout}{done.stderr}"
    return done


def keep_logs(state):
    """Copies the logs of a cluster's programs and pods to .cache/logs, and says so."""
    kept = ROOT / ".cache/logs" / Path(state).name
    shutil.rmtree(kept, ignore_errors=True)
    for pattern in ("*.log", "*/*.log", "*/log/pods/*/*/*.log"):
        for log in Path(state).glob(pattern):
            copy = kept / log.relative_to(state)
            copy.parent.mkdir(parents=True, exist_ok=True)
            # A pod's log may go at any moment.
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(log, copy)
    print(f"The cluster's logs are in {kept}", file=sys.stderr)


@contextlib.contextmanager
def cluster_folder(name):
    """Has every call go to one cluster: that in CLUSTER_DIR, or else in .cache, with `name` added."""
    before = os.environ.get("CLUSTER_DIR")
    os.environ["CLUSTER_DIR"] = (before or str(ROOT / ".cache/test-cluster")) + name
    try:
        yield Path(os.environ["CLUSTER_DIR"])
    finally:
        del os.environ["CLUSTER_DIR"]
        if before:
            os.environ["CLUSTER_DIR"] = before


@contextlib.contextmanager
def running_cluster(gpu, name="", release="", family="ipv4"):
    """Starts a cluster. With KEEP_CLUSTER it stays up, and its next use brings it up to date.

    `release` is the dist/ of another release, to install in place of this one.
    """
    keep = os.environ.get("KEEP_CLUSTER") and not release and family == "ipv4"
    with cluster_folder(name) as state:
        try:
            if keep and state.exists():
                cluster("update", env={"BUILD": "0"})
            else:
                cluster("down")
                options = {"GPU": gpu, "RELEASE": str(release), "IP_FAMILY": family}
                cluster("up", env={"BUILD": "0", **options})
            yield
        except BaseException:
            keep_logs(state)
            raise
        finally:
            if not keep:
                cluster("down")


@contextlib.contextmanager
def running_on(host, *command):
    with subprocess.Popen([ROOT / "e2e/cluster", "on", host, *command]) as process:
        try:
            yield
        finally:
            process.terminate()


def settle(system):
    for workload in ("deployment/tranche-operator", "daemonset/tranche-node"):
        system.kubectl("rollout", "status", workload, "--timeout=180s")
    system.kubectl("wait", "--for=condition=Ready", "gpunodes", "--all", "--timeout=60s")


@contextlib.contextmanager
def settings(system, *values):
    upgrade = ["helm", "--namespace", system.name, "upgrade", "tranche", CHART, "--reset-values"]
    try:
        cluster(*upgrade, *(f"--set={value}" for value in values))
        yield
    finally:
        cluster(*upgrade)
        settle(system)


@contextlib.contextmanager
def operator_settings(system, *values):
    """The same, once no replica with the old settings is left to answer."""

    def wait():
        settle(system)
        until(lambda: len(system.pods("-l", OPERATOR)) == 2)

    with settings(system, *values):
        wait()
        yield
    wait()


def delivery(system, name):
    return operator_settings(system, f"delivery={name}")


def leader(system):
    """The operator pod whose scheduler holds the Lease."""
    holder = until(lambda: system.get("lease", "tranche")["spec"].get("holderIdentity"))
    return system.get("pod", holder.split("_")[0])


def send_signal(pod, signal, *names):
    """To the first process of each named container of a pod, behind the kubelet's back."""
    ctr = ["on", pod["spec"]["nodeName"], "ctr", "--namespace", "k8s.io", "tasks", "kill"]
    for status in pod["status"]["containerStatuses"]:
        if status["name"] in names:
            cluster(*ctr, "--signal", signal, status["containerID"].split("/")[-1], check=False)


def process_of(pod):
    """The id of the first process of a pod's first container."""
    tasks = cluster("on", pod["spec"]["nodeName"], "ctr", "--namespace", "k8s.io", "tasks", "ls")
    container_id = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
    return int(re.search(rf"{container_id}\s+(\d+)", tasks.stdout)[1])


def metrics_of(pod):
    url = f"http://{pod['status']['podIP']}:8080/metrics"
    return cluster("on", "control", "busybox", "wget", "-qO-", url).stdout


def scrape(system):
    """The metrics of every agent and operator."""
    return "".join(map(metrics_of, system.pods("--field-selector=status.phase=Running").values()))


def container(name="app", hold="1Mi", **fields):
    return {"name": name, "image": IMAGE, "command": ["gpu-hold", hold], **fields}


def pod(name, share=None, hold="1Mi", node=None, annotations=None, **spec):
    annotations = {**({SIZE: share} if share is not None else {}), **(annotations or {})}
    if node:
        spec["nodeSelector"] = {"kubernetes.io/hostname": node}
    defaults = {"containers": [container(hold=hold)], "terminationGracePeriodSeconds": 1}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {**defaults, **spec},
    }


def unguarded_pod(name, share, hold, **options):
    app = container(command=["unguarded", "/usr/bin/gpu-hold", hold])
    return pod(name, share, containers=[app], **options)


def python_pod(name, source, share="2Gi", node=None, **annotations):
    """It borrows this Python, and has a path of its own, as many images do."""
    folders = [sys.prefix, str(ROOT / "e2e"), "/usr/lib/x86_64-linux-gnu/libutil.so.1"]
    app = container(
        command=["env", f"PYTHONPATH={ROOT}/e2e", sys.executable, "-uc", source],
        volumeMounts=[{"name": f"v{i}", "mountPath": folder} for i, folder in enumerate(folders)],
    )
    volumes = [{"name": f"v{i}", "hostPath": {"path": folder}} for i, folder in enumerate(folders)]
    options = {"securityContext": {"runAsUser": 1000}, "restartPolicy": "Never", "node": node}
    return pod(
        name, share, annotations=ours(**annotations), containers=[app], volumes=volumes, **options
    )


def elastic(name, share, limit, park_after=None, **more):
    made = pod(name, share, **more)
    made["metadata"]["annotations"][LIMIT] = limit
    if park_after:
        made["metadata"]["annotations"][PARK_AFTER] = park_after
    return made


def wrapped(kind, bare):
    if kind == "Pod":
        return bare
    labels = {"app": bare["metadata"]["name"]}
    metadata = {"labels": labels, "annotations": bare["metadata"]["annotations"]}
    spec = {"template": {"metadata": metadata, "spec": bare["spec"]}}
    if "Job" in kind:
        bare["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": labels}
    if kind == "CronJob":
        spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}}
    version = "batch/v1" if "Job" in kind else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": labels["app"]}, "spec": spec}


def ours(**annotations):
    return {f"tranche.dev/{key.replace('_', '-')}": value for key, value in annotations.items()}


def labelled(pod, **labels):
    return {**pod, "metadata": {**pod["metadata"], "labels": labels}}


def quota(name, limit=None, **spec):
    return {
        "apiVersion": "tranche.dev/v1alpha1",
        "kind": "GpuMemoryQuota",
        "metadata": {"name": name},
        "spec": spec if limit is None else {"limit": limit, **spec},
    }


def team_quota(name, limit=None, **spec):
    """For the namespaces whose label `team` is its name."""
    selector = {"namespaceSelector": {"matchLabels": {"team": name}}}
    return {**quota(name, limit, **selector | spec), "kind": "ClusterGpuMemoryQuota"}


def priority_class(name, value):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return {**kind, "metadata": {"name": name}, "value": value}


def pools(pod):
    text = pod["metadata"].get("annotations", {}).get("tranche.dev/placement", '{"pools": []}')
    return json.loads(text)["pools"]


def booked(pods):
    """What some pods with no init containers have booked of each card."""
    total = Counter()
    for grant in (grant for pod in pods for pool in pools(pod) for grant in pool["cards"]):
        total[grant["uuid"]] += grant["booked"]
    return total


def placement(pod):
    """For each container with a share: its card and its limit in bytes."""
    return {
        name: (pool["cards"][0]["uuid"], pool["cards"][0]["limit"])
        for pool in pools(pod)
        for name in pool["containers"]
    }


class Namespace:
    def __init__(self, name):
        self.name, self.api = name, Api()
        self.path = f"/api/v1/namespaces/{name}"

    def create(self):
        self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        until(lambda: self.api.read(f"{self.path}/serviceaccounts")["items"], pause=0.02)
        return self

    def delete(self):
        """Starts on its pods and quotas at once, which the namespace's controller does only later."""
        self.api.call("DELETE", self.path)
        self.api.call("DELETE", f"{self.path}/pods")
        self.api.call("DELETE", f"{OURS}/namespaces/{self.name}/gpumemoryquotas")

    def join(self, team):
        """Sets the label by which `team_quota` selects. None takes it off."""
        self.api.call("PATCH", self.path, {"metadata": {"labels": {"team": team}}})

    def viewer(self):
        """The flags of a user who has only the role `view`, in this namespace."""
        self.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer")
        return ["--as", "viewer"]

    def kubectl(self, *args, **options):
        return cluster("kubectl", "--namespace", self.name, *args, **options)

    def tranche(self, *args, **options):
        return cluster("on", "control", TRANCHE, *args, "--namespace", self.name, **options)

    def why(self, name, text):
        """Waits for `tranche why` to say `text`, and gives all that it says."""

        def ask():
            return self.tranche("why", name, check=False).stdout

        with contextlib.suppress(AssertionError):
            return until(lambda: text in (said := ask()) and said)
        raise AssertionError(f"{text!r} is not in: {ask()}")

    def apply(self, *objects, dry_run=False, check=True):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        flags = ["--dry-run=server"] if dry_run else []
        return self.kubectl("apply", *flags, "-f", "-", stdin=text, check=check)

    def refusal(self, *objects):
        done = self.apply(*objects, dry_run=True, check=False)
        assert done.returncode != 0, f"accepted: {objects}"
        return done.stderr

    def get(self, *what):
        # Tests poll for these, and a kubectl for each look would take most of a core.
        match what:
            case ["pod", name] if not name.startswith("-"):
                return self.api.read(f"{self.path}/pods/{name}")
            case ["pods" | "events" as kind]:
                return self.api.read(f"{self.path}/{kind}")
            case ["pods" | "events" as kind, "-l" | "--field-selector" as flag, selector]:
                query = {"labelSelector" if flag == "-l" else "fieldSelector": selector}
                return self.api.read(f"{self.path}/{kind}?{urlencode(query)}")
            case ["gmq", name] if not name.startswith("-"):
                return self.api.read(f"{OURS}/namespaces/{self.name}/gpumemoryquotas/{name}")
            case ["gpunode", name] if not name.startswith("-"):
                return self.api.read(f"{OURS}/gpunodes/{name}")
        return json.loads(self.kubectl("get", *what, "-o", "json").stdout)

    def pods(self, *selection):
        return {p["metadata"]["name"]: p for p in self.get("pods", *selection)["items"]}

    def phase(self, name):
        return self.get("pod", name)["status"]["phase"]

    def logs(self, name, container="app"):
        """Nothing, until the container has started."""
        try:
            return self.api.call("GET", f"{self.path}/pods/{name}/log?container={container}")
        except Refused:
            return ""

    def placed(self, name, container="app", seconds=60):
        """Waits for a pod to be placed, and gives a container's limit in MiB."""
        return until(lambda: placement(self.get("pod", name)), seconds)[container][1] // MIB

    def held(self, name, container="app", seconds=60):
        """Waits for gpu-hold's line, and gives its two figures."""
        line = r"held (\d+) of (\d+)"
        found = until(lambda: re.search(line, self.logs(name, container)), seconds)
        return int(found[1]), int(found[2])

    def event(self, name, text):
        """Waits for an event of the pod that contains `text`."""

        def find():
            events = self.get("events", "--field-selector", f"involvedObject.name={name}")
            return next((e["message"] for e in events["items"] if text in e["message"]), None)

        return until(find)

    def condition(self, name, kind):
        conditions = self.get("pod", name)["status"].get("conditions", [])
        return next((c for c in conditions if c["type"] == kind), None)

    def limited(self, name):
        """The pod's condition that says whether its limit is in force, if it has one yet."""
        return self.condition(name, "tranche.dev/GpuMemoryLimited")

    def is_parked(self, name):
        return (self.condition(name, PARKED) or {}).get("status") == "True"

    def limit_says(self, name, text):
        """Waits for `text` in that condition's message."""
        until(lambda: text in (self.limited(name) or {}).get("message", ""))

    def staying(self):
        """The names of the pods that have a node and have not been told to leave it."""
        placed = (each["metadata"] for each in self.pods().values() if "nodeName" in each["spec"])
        return {each["name"] for each in placed if "deletionTimestamp" not in each}

    def resize(self, name, share, key=SIZE, check=True):
        return self.kubectl("annotate", "--overwrite", "pod", name, f"{key}={share}", check=check)

    def quota_shows(self, name, kind="gmq", **expected):
        """Waits for these fields in a quota's status, and gives all of it."""

        def find():
            status = self.get(kind, name).get("status", {})
            return status if expected.items() <= status.items() else print(status)

        return until(find)

    def run_in(self, name, *command):
        return self.kubectl("exec", name, "-c", "app", "--", *command, check=False)

    def shell(self, name, script):
        """The output of a script in a pod, which must succeed."""
        done = self.run_in(name, "sh", "-ec", script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
