"""A real Prometheus beside the local cluster, which finds Tranche as the chart's ServiceMonitors do."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.cluster import Namespace, cluster, running_on
from support import ROOT, until

FILES = ROOT / "charts/tranche/files"
# On the control host.
URL = "http://127.0.0.1:9090"


def query(expression: str) -> Any:
    """The series of an expression now, or None if Prometheus does not answer."""
    ask = ["promtool", "query", "instant", "-o", "json", URL, expression]
    return json.loads(cluster("on", "control", *ask, check=False).stdout or "null")


@contextlib.contextmanager
def running_prometheus(system: Namespace, folder: Path, interval: str) -> Iterator[None]:
    discovery = {"role": "endpoints", "namespaces": {"names": [system.name]}}
    discovery["kubeconfig_file"] = str(system.api.state / "admin.conf")
    labels = {"job": "service_name", "namespace": "namespace", "pod": "pod_name"}
    relabel = [
        {"source_labels": [f"__meta_kubernetes_{source}"], "target_label": target}
        for target, source in labels.items()
    ]
    port = ["__meta_kubernetes_endpoint_port_name"]
    job = {
        "job_name": "tranche",
        "honor_labels": True,
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {"source_labels": port, "regex": "metrics", "action": "keep"},
            *relabel,
        ],
    }
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": [str(FILES / name) for name in ("alerts.yaml", "rules.yaml")],
        "scrape_configs": [job],
    }
    (folder / "config").write_text(json.dumps(config))
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]
    address = URL.removeprefix("http://")
    with running_on("control", "prometheus", *flags, f"--web.listen-address={address}"):
        until(lambda: len(query("up == 1") or []) == 4)
        yield
