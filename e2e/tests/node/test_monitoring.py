"""Metrics, alerts and the dashboard, with a real Prometheus; logs; and the limits of the ports."""

import json
import re
import select
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from harness.api import UNCHECKED, counters, join_control_network
from harness.cluster import (
    AGENT,
    OPERATOR,
    container,
    elastic,
    pod,
    process_of,
    quota,
    scrape,
    team_quota,
    unguarded_pod,
)
from harness.prometheus import FILES, query, running_prometheus
from support import GIB, ROOT, until


@pytest.fixture
def prometheus(kubernetes, tmp_path):
    with running_prometheus(kubernetes, tmp_path, "1s"):
        yield query


@pytest.mark.slow
def test_the_dashboard_and_alerts_work_on_real_series_which_go_with_their_pods(prometheus, team):
    def value(expression):
        return [float(series["value"][1]) for series in prometheus(expression)]

    greedy = container(command=["sh", "-c", "gpu-hold 5Gi; exec gpu-hold 1Gi"])
    team.join("vision")
    team.apply(
        quota("team", "8Gi", guaranteed="1Gi", elasticLimit="20Gi"),
        team_quota("vision", "9Gi", elasticLimit="20Gi"),
    )
    team.apply(
        pod("p", "4Gi", containers=[greedy]),
        unguarded_pod("slipped", "2Gi", "1Gi"),
        pod("late", "7Gi"),
        elastic("burst", "0", "1Gi"),
    )
    mine = f'namespace="{team.name}"'
    for expression, expected in {
        f'tranche_pool_refusals_total{{{mine}, pod="p"}}': 1,
        f'tranche_pool_limit_bytes{{{mine}, pod="p"}}': 4 * GIB,
        f'round(tranche_audit_drift_bytes{{{mine}, pod="slipped"}} / 2^30)': 1,
        f"tranche_quota_booked_bytes{{{mine}}}": 6 * GIB,
        f"tranche_quota_waiting_pods{{{mine}}}": 1,
        "sum(tranche_card_booked_bytes)": 6 * GIB,
        "sum(tranche_card_capacity_bytes)": 128 * GIB,
        'tranche_cluster_quota_booked_bytes{quota="vision"}': 6 * GIB,
        "sum(tranche_leader)": 1,
        'count(up{job="tranche-node-metrics"})': 2,
    }.items():
        until(lambda case=(expression, expected): value(case[0]) == [case[1]] or print(case))
    (alert,) = until(
        lambda: prometheus("ALERTS{severity!='info', alertname!='TrancheHasNoLeader'}")
    )
    assert (
        alert["metric"]["alertname"] == "TrancheLimitNotInForce"
        and alert["metric"]["pod"] == "slipped"
    )

    dashboards = [path.read_text() for path in FILES.glob("dashboard*.json")]
    panels = [panel for dashboard in dashboards for panel in json.loads(dashboard)["panels"]]
    for target in (target for panel in panels for target in panel["targets"]):
        expression = re.sub(r"\$(node|namespace|team)", ".*", target["expr"]).replace(
            "$__rate_interval", "1m"
        )
        (series, *_) = until(lambda asked=expression: prometheus(asked) or print(asked), 10)
        assert (
            set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= series["metric"].keys()
        )
    others = [FILES / "alerts.yaml", FILES / "rules.yaml", ROOT / "docs/monitoring.md"]
    named = "".join(dashboards + [path.read_text() for path in others])
    # Only a failing card has those two, and test_failed_cards.py looks at them.
    for name in set(re.findall(r"(?:\w+:)?\btranche_[\w:]+", named)) - {
        "tranche_card_withheld",
        "tranche_card_xid_errors_total",
    }:
        assert prometheus(f'{{__name__=~"{name}(_count)?"}}'), name

    team.kubectl("delete", "pods,gmq", "--all")
    # A namespace's team stays, and so do the counters, until Prometheus is sure to have had them.
    lasting = "__name__!~'tranche_namespace_team|.*_byte_seconds_total|.*_gpu_seconds_total'"
    until(lambda: prometheus(f"{{__name__=~'tranche_.*', {lasting}, {mine}}}") == [])


def test_logs_are_json_and_say_nothing_of_a_pod_that_goes_well(kubernetes, team):
    def logs(*since):
        flags = ["--tail=-1", *since]
        each = (
            kubernetes.kubectl("logs", "-l", label, *flags).stdout for label in (AGENT, OPERATOR)
        )
        return [json.loads(line) for line in "".join(each).splitlines()]

    assert all({"timestamp", "level", "message"} <= line.keys() for line in logs()) and logs()
    time.sleep(1)
    since = datetime.now(UTC).strftime("--since-time=%Y-%m-%dT%H:%M:%SZ")
    team.apply(quota("team", "8Gi"), pod("p", "4Gi", "1Gi"))
    until(lambda: team.limited("p"))
    team.kubectl("delete", "pod", "p")
    until(lambda: team.name not in str(counters(scrape(kubernetes), "tranche_pool_limit_bytes")))
    assert logs(since) == []


def answer(connection, request=b""):
    """The status, or None if it is closed without one."""
    try:
        connection.sendall(request)
        return int(connection.recv(4096)[9:12] or 0) or None
    except (ConnectionError, ssl.SSLError):
        return None


@pytest.mark.parametrize(
    ("label", "ports"),
    [(AGENT, [8080]), (OPERATOR, [8080, 10250, 10259])],
)
def test_every_port_that_kubernetes_calls_is_open_on_ipv4_and_ipv6(kubernetes, label, ports):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    process = process_of(kubernetes.get("pods", "-l", label)["items"][0])
    for address in ("127.0.0.1", "::1"):
        for port in ports:
            connect = ["bash", "-c", f": </dev/tcp/{address}/{port}"]
            subprocess.run(["nsenter", f"--net=/proc/{process}/ns/net", *connect], check=True)


@pytest.mark.slow
def test_the_ports_limit_size_time_and_connections(kubernetes, team):
    operator, agent = (
        kubernetes.get("pods", "-l", label)["items"][0]["status"]["podIP"]
        for label in (OPERATOR, AGENT)
    )

    def probe(opened):
        join_control_network()

        def connect(host, port=8080, source="10.200.0.1"):
            plain = opened.enter_context(socket.create_connection((host, port), 20, (source, 0)))
            return plain if port == 8080 else opened.enter_context(UNCHECKED.wrap_socket(plain))

        def post(size):
            return f"POST /pods HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {size}\r\n\r\n".encode()

        get = b"GET /metrics HTTP/1.1\r\n"
        assert answer(connect(operator, 10250), post((7 << 20) + 1)) == 413
        assert answer(connect(operator, 10250), post(2) + b"[]") in (400, 422)
        for host in (operator, agent):
            assert answer(connect(host), get + b"\r\n") == 200
            assert answer(connect(host), get + b"Content-Length: 1\r\n\r\n") == 413
            assert answer(connect(host), get + b"A: " + b"a" * 40_000 + b"\r\n\r\n") in (431, None)

        slow_bodies = [connect(operator, 10250) for _ in range(8)]
        for connection in slow_bodies:
            connection.sendall(post(7 << 20) + b"{")
        silent = [connect(agent) for _ in range(32)]
        silent[0].sendall(get)
        # One makes way for the next. Those that come together can be accepted in any order.
        assert answer(connect(agent), get + b"\r\n") == 200
        (closed,) = until(lambda: select.select(silent, [], [], 0)[0], 5)
        assert answer(closed) is None
        assert answer(connect(agent, source="10.96.0.1"), get + b"\r\n") == 200
        for _ in range(4):
            team.apply(pod("p", "1Gi"), dry_run=True)
        assert {answer(connection) for connection in slow_bodies} == {408}
        assert {answer(connection) for connection in silent} <= {None, 408}
        assert answer(connect(agent), get + b"\r\n") == 200

    with ThreadPoolExecutor(1) as thread, ExitStack() as opened:
        thread.submit(probe, opened).result()
