"""Upgrading, rolling back and uninstalling the packaged chart, and its options."""

import base64
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import (
    OPERATOR,
    cluster,
    container,
    pod,
    python_pod,
    quota,
    settings,
    settle,
)
from support import CHART, ROOT, TRANCHE, until

LOOP = """
import signal, sys, time
from support.cuda import Cuda
cuda = Cuda()
print("looping")
while True:
    cuda.free(cuda.alloc(1 << 30))
    assert cuda.alloc(2 << 30) is None
    time.sleep(0.05)
"""
EVERYTHING = [
    f"monitoring.{part}.enabled=true" for part in ("serviceMonitors", "alerts", "dashboard")
]


def chart():
    return CHART


def helm(*arguments):
    return cluster("helm", "--namespace", "tranche-system", *arguments).stdout


def builds(node="node2"):
    """Each of the node's files of libraries, with what would show it to have been written."""
    find = ["find", "/var/lib/tranche/lib", "-name", "*.so", "-printf", "%p %i %T@\n"]
    done = cluster("on", node, *find, check=False)
    # The agent may remove a build while it is being listed.
    errors = {line.rpartition(": ")[2] for line in done.stderr.splitlines()}
    was_removed = done.stdout and errors == {"No such file or directory"}
    assert done.returncode == 0 or was_removed, done.stderr
    return set(done.stdout.splitlines())


def import_next_release(folder):
    """The same image, but for a word in the libraries that it carries."""
    subprocess.run([ROOT / "scripts/image-root", folder], check=True)
    changed = TRANCHE.read_bytes().replace(
        b"Importing this package loads", b"Importing THIS package loads"
    )
    (folder / "usr/bin/tranche").write_bytes(changed)
    cluster("image", "localhost/tranche:next", folder, '"Entrypoint": ["/usr/bin/tranche"]')


@pytest.mark.slow
def test_an_upgrade_and_a_rollback_under_load_disturb_no_pod_and_fail_none(
    kubernetes, team, tmp_path
):
    import_next_release(tmp_path)
    team.apply(python_pod("old", LOOP, node="node2"))
    until(lambda: "looping" in team.logs("old"))
    first, done = builds(), threading.Event()

    def create_pods():
        brief = container(
            command=["sh", "-c", "timeout 30 gpu-hold 2Gi 2>&1 | grep 'of the 1024 MiB limit'"]
        )
        names = []
        while not done.wait(1.5):
            names.append(f"p{len(names)}")
            team.apply(
                pod(
                    names[-1],
                    "1Gi",
                    node=f"node{len(names) % 2 + 1}",
                    containers=[brief],
                    restartPolicy="Never",
                )
            )
        return names

    def ask_the_webhook():
        while not done.wait(0.1):
            team.apply(*[pod("dry", "1Gi")] * 5, dry_run=True)

    with ThreadPoolExecutor() as threads:
        created, asked = threads.submit(create_pods), threads.submit(ask_the_webhook)
        try:
            helm("upgrade", "tranche", chart(), "--set=image.tag=next", "--wait", "--timeout=5m")
            settle(kubernetes)
            team.apply(python_pod("new", LOOP, node="node2"))
            until(lambda: "looping" in team.logs("new"), 120)
            assert builds() > first
        finally:
            try:
                helm("rollback", "tranche", "--wait", "--timeout=5m")
                settle(kubernetes)
                until(lambda: len(kubernetes.pods("-l", OPERATOR)) == 2)
            finally:
                done.set()
        names, _ = created.result(), asked.result()

    until(
        lambda: (
            team.pods("--field-selector=status.phase!=Succeeded,status.phase!=Failed").keys()
            <= {"old", "new"}
        ),
        180,
    )
    phases = {name: each["status"]["phase"] for name, each in team.pods().items()}
    assert phases == {"old": "Running", "new": "Running", **dict.fromkeys(names, "Succeeded")}
    assert len(names) > 10 and builds() > first
    for name, word in (("old", "this"), ("new", "THIS")):
        assert (
            f"Importing {word}"
            in team.run_in(name, "cat", "/.tranche/lib/python/tranche/__init__.py").stdout
        )
    team.kubectl("delete", "pod", "new")
    until(lambda: builds() == first and len(builds("node1")) == len(first))


@pytest.mark.slow
def test_an_uninstall_leaves_no_webhook_and_keeps_quotas_and_limits(kubernetes, team):
    team.apply(quota("q", "6Gi"), pod("p", "4Gi"))
    team.held("p")
    try:
        helm("uninstall", "tranche", "--wait", "--cascade=foreground")
        kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies"
        kinds += ",validatingadmissionpolicybindings,clusterroles,clusterrolebindings,crds,services,secrets,pods"
        left = [
            name
            for name in kubernetes.kubectl("get", kinds, "-o", "name").stdout.split()
            if "tranche" in name
        ]
        kept = ["clustergpumemoryquotas", "gpumemoryquotas"]
        assert left == [
            f"customresourcedefinition.apiextensions.k8s.io/{name}.tranche.dev" for name in kept
        ]
        assert "exit code 3" in team.run_in("p", "gpu-hold", "4Gi").stderr
        assert "is not installed" in team.tranche("doctor", check=False).stdout
        assert "is not installed" in team.tranche("top", check=False).stderr
        team.apply(pod("meanwhile", "1Gi"))
        team.why("meanwhile", "made while Tranche was not installed")
    finally:
        helm("install", "tranche", chart(), "--wait", "--timeout=3m")
        settle(kubernetes)
    team.apply(pod("over", "3Gi"))
    team.event("over", 'quota "q" has only 2Gi left')


def open_kind(group, kind):
    """A stand-in for another project's CRD."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
    }
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    kind_of = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return {**kind_of, "metadata": {"name": f"{kind.lower()}s.{group}"}, "spec": spec}


@pytest.mark.slow
def test_cert_manager_and_monitoring_objects(kubernetes, team, tmp_path):
    """This test plays cert-manager's part."""

    def issue(name, *more):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt"]
        request = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-config",
            "/dev/null",
        ]
        subprocess.run(
            [*request, "-subj", f"/CN={name}", *files, *more], check=True, capture_output=True
        )
        return {suffix: (tmp_path / f"{name}.{suffix}").read_text() for suffix in ("crt", "key")}

    def renew(authority):
        spec = kubernetes.get("certificate", "tranche")["spec"]
        trusted = issue(authority, "-addext", "basicConstraints=critical,CA:TRUE")["crt"]
        signer = ["-CA", tmp_path / f"{authority}.crt", "-CAkey", tmp_path / f"{authority}.key"]
        leaf = issue("leaf", *signer, "-addext", f"subjectAltName=DNS:{spec['dnsNames'][0]}")
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": spec["secretName"]}}
        kubernetes.apply({**secret, "stringData": {f"tls.{key}": it for key, it in leaf.items()}})
        for kind in ("mutatingwebhookconfiguration", "validatingwebhookconfiguration"):
            config = kubernetes.get(kind, "tranche")
            assert (
                config["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
                == "tranche-system/tranche"
            )
            bundle = {"caBundle": base64.b64encode(trusted.encode()).decode()}
            patch = {
                "webhooks": [
                    {"name": webhook["name"], "clientConfig": bundle}
                    for webhook in config["webhooks"]
                ]
            }
            kubernetes.kubectl("patch", kind, "tranche", "-p", json.dumps(patch))

    def is_served():
        return team.apply(*[pod("p", "1Gi")] * 4, dry_run=True, check=False).returncode == 0

    kinds = {
        "cert-manager.io": ["Issuer", "Certificate"],
        "monitoring.coreos.com": ["ServiceMonitor", "PrometheusRule"],
    }
    kubernetes.apply(*(open_kind(group, kind) for group, names in kinds.items() for kind in names))
    with settings(kubernetes, "webhook.certManager.enabled=true", *EVERYTHING):
        renew("first")
        settle(kubernetes)
        until(lambda: len(kubernetes.pods("-l", OPERATOR)) == 2)
        # The replicas that have left put their own trust back while they lasted.
        replicas = kubernetes.pods("-l", OPERATOR).keys()
        for authority in ("second", "third"):
            renew(authority)
            until(is_served)
        assert kubernetes.pods("-l", OPERATOR).keys() == replicas

        for monitor in kubernetes.get("servicemonitors")["items"]:
            labels = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
            (service,) = kubernetes.get("services", "-l", labels)["items"]
            assert service["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]
        assert "{{ $labels.pod }}" in str(
            kubernetes.get("prometheusrule", "tranche")["spec"]["groups"]
        )
        (dashboard,) = kubernetes.get("configmaps", "-l", "grafana_dashboard=1")["items"]
        assert json.loads(dashboard["data"]["tranche.json"])["uid"] == "tranche"
    until(lambda: len(kubernetes.pods("-l", OPERATOR)) == 2 and is_served())
