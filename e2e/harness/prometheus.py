"""A real Prometheus beside the local cluster, which scrapes Tranche."""

import contextlib
import json
import threading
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


def write_targets(system: Namespace, path: Path) -> None:
    """Those that the chart's ServiceMonitors would give, with their labels."""
    slices = f"/apis/discovery.k8s.io/v1/namespaces/{system.name}/endpointslices"
    targets = []
    for each in system.api.read(slices)["items"]:
        job = each["metadata"]["labels"]["kubernetes.io/service-name"]
        for endpoint in (each["endpoints"] or []) if job.endswith("-metrics") else []:
            labels = {"job": job, "namespace": system.name, "pod": endpoint["targetRef"]["name"]}
            address = f"{endpoint['addresses'][0]}:{each['ports'][0]['port']}"
            targets.append({"targets": [address], "labels": labels})
    path.with_suffix(".new").write_text(json.dumps(targets))
    path.with_suffix(".new").rename(path)


@contextlib.contextmanager
def running_prometheus(system: Namespace, folder: Path, interval: str) -> Iterator[None]:
    """Debian's build cannot discover targets in Kubernetes, so they are kept in a file."""
    targets, stopped = folder / "targets.json", threading.Event()

    def follow_targets() -> None:
        while not stopped.wait(1):
            write_targets(system, targets)

    job = {
        "job_name": "tranche",
        "honor_labels": True,
        "file_sd_configs": [{"files": [str(targets)]}],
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
        threading.Thread(target=follow_targets).start()
        try:
            until(lambda: len(query("up == 1") or []) == 4)
            yield
        finally:
            stopped.set()
