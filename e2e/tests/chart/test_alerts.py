"""The chart's alerts and recording rules, under Prometheus's own test runner."""

import re
import subprocess

from support import ROOT

FILES = ROOT / "charts/tranche/files"


def check_with_promtool(name):
    cases = ROOT / "e2e/tests/chart" / name
    done = subprocess.run(
        ["promtool", "test", "rules", cases], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return cases


def test_the_recording_rules_sum_by_team():
    check_with_promtool("rules.yaml")


def test_each_alert_fires_and_keeps_quiet_when_it_should():
    cases = check_with_promtool("alerts.yaml")
    for alert in re.findall(r"alert: (\w+)", (FILES / "alerts.yaml").read_text()):
        assert alert in cases.read_text()
