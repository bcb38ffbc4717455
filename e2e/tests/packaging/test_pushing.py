"""`make push`, against a registry of the test's own."""

import json
import re
import socket
import subprocess

from support import ROOT, until


def test_a_pushed_chart_names_the_pushed_image(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": address}}
    (tmp_path / "config.yml").write_text(json.dumps(config))

    def run(*command, check=True):
        return subprocess.run(command, capture_output=True, text=True, check=check)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "config.yml"], **quiet) as server:
        try:
            until(lambda: run("crane", "catalog", address, check=False).returncode == 0)
            printed = run("env", f"REGISTRY={address}/team/", ROOT / "scripts/push").stdout.split()
            assert printed[:2] == ["helm", "install"]
            rendered = run(
                "helm", "template", *printed[2:], "--kube-version=v1.34.2-eks-abc"
            ).stdout
            images = set(re.findall(r'image: "(.*)"', rendered))
            (ours,) = images - {"registry.k8s.io/kube-scheduler:v1.34.2"}
            assert ours.startswith(f"{address}/team/tranche:")
            assert "PASS" in run("crane", "validate", "--remote", ours).stdout
        finally:
            server.kill()
