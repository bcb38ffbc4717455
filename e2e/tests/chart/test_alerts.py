"""The chart's alerts, under Prometheus's own test runner."""

import re
import subprocess

from support import ROOT

FILES = ROOT / "charts/tranche/files"


def test_each_alert_fires_and_keeps_quiet_when_it_should():
    cases = ROOT / "e2e/tests/chart/alerts.yaml"
    done = subprocess.run(
        ["promtool", "test", "rules", cases], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for alert in re.findall(r"alert: (\w+)", (FILES / "alerts.yaml").read_text()):
        assert alert in cases.read_text()
