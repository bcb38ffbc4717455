"""`tranche usage`, against a real Prometheus that is given a made-up day."""

import csv
import io
import json
import socket
import subprocess
import time

import pytest

from support import GIB, TRANCHE, until

HOUR = 3600
# The start of the day before yesterday.
START = (int(time.time()) // 86400 - 2) * 86400
LATE = 21 * HOUR + 600
FORMULA = '=cmd|" /C calc"!A0,\x1b[2J'
# Namespace, workload, node, model, the first and the last second, and the GiB booked and used.
PODS = [
    ("dev", "deployment/web", "n1", "NVIDIA L4", 0, 10 * HOUR, 10, 2),
    ("prod", "job/train", "n2", "NVIDIA H100", HOUR, 3 * HOUR, 40, 39),
    ("prod", "job/short", "n1", "NVIDIA L4", HOUR + 7, HOUR + 25, 20, 20),
    ("solo", FORMULA, "n1", "NVIDIA L4", 0, HOUR, 1, 0),
    ("dev", "job/lost", "n3", "NVIDIA L4", 12 * HOUR, 14 * HOUR, 4, 4),
]
# Namespace, team, and the first and the last second.
TEAMS = [
    ("dev", "vision", 0, 4 * HOUR),
    ("dev", "speech", 4 * HOUR, 24 * HOUR),
    ("prod", "vision", 0, 24 * HOUR),
    ("solo", "namespace/solo", 0, 24 * HOUR),
]


def series(name, labels, first, last, value):
    """Scraped each minute. Node n3 goes silent at 13:00, and Prometheus is down from 20:00 to 21:00."""
    text = ",".join(
        f'{key}="{value.replace(chr(34), chr(92) + chr(34))}"' for key, value in labels.items()
    )
    is_silent = labels.get("node") == "n3" and name != "tranche_node_booked_bytes"
    for second in range(0, 24 * HOUR, 60):
        is_lost = 20 * HOUR < second < 21 * HOUR or (is_silent and second > 13 * HOUR)
        if first <= second <= last and not is_lost:
            yield f"{name}{{{text}}} {value(second)} {START + second}\n"


def history():
    yield from series("tranche_booked_bytes", {}, 0, 24 * HOUR, lambda _: 1)
    for node in ("n1", "n2", "n3"):
        yield from series("tranche_usage_age_seconds", {"node": node}, 0, 24 * HOUR, lambda _: 1)
    yield from series(
        "tranche_node_booked_bytes", {"node": "n3"}, 12 * HOUR, 14 * HOUR, lambda _: 1
    )
    for namespace, team, first, last in TEAMS:
        labels = {"namespace": namespace, "team": team, "since": str(START + first)}
        yield from series("tranche_namespace_team", labels, first, last, lambda _: 1)
    for index, kind in enumerate(["booked", "used"]):
        for namespace, workload, node, model, first, last, *gib in PODS:
            labels = {"namespace": namespace, "workload": workload, "node": node, "model": model}
            labels["since"] = str(START + first)

            def total(second, first=first, last=last, size=gib[index] * GIB):
                return (min(second, last) - first) * size

            yield from series(
                f"tranche_{kind}_byte_seconds_total", labels, first, last + HOUR, total
            )
    # In the day's last hours, a notebook has 8 GiB parked for one, and a quarter of a card's time in the next.
    labels = {"namespace": "solo", "workload": "pod/notebook", "node": "n1", "model": "NVIDIA L4"}
    labels["since"] = str(START + LATE)
    for name, first, rate in (("parked_byte", LATE, 8 * GIB), ("gpu", LATE + HOUR, 0.25)):

        def late_total(second, first=first, rate=rate):
            return min(max(second - first, 0), HOUR) * rate

        yield from series(f"tranche_{name}_seconds_total", labels, LATE, 24 * HOUR, late_total)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "history").write_text("".join(history()) + "# EOF\n")
    (folder / "config").write_text("{}")
    load = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=48h"]
    subprocess.run([*load, folder / "history", folder / "data"], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]
    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"]) as server:
        try:
            until(lambda: usage(address, 0, 1).returncode == 0)
            yield address
        finally:
            server.terminate()


def usage(address, since, end, *flags):
    """For the time between two hours of the day."""
    times = [time.strftime("%FT%TZ", time.gmtime(START + hour * HOUR)) for hour in (since, end)]
    command = [
        TRANCHE,
        "usage",
        f"--prometheus={address}",
        "--since",
        times[0],
        "--until",
        times[1],
    ]
    return subprocess.run([*command, *flags], capture_output=True, text=True, check=False)


def hours(address, since, end, *flags):
    """The GiB-hours that each row has booked, in order."""
    done = usage(address, since, end, "-ojson", *flags)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    return [(row["name"], round(row["bookedByteSeconds"] / GIB / HOUR, 4)) for row in rows]


def test_the_bill_is_exact_ranks_waste_and_follows_a_namespace_to_its_new_team(prometheus):
    assert hours(prometheus, 0, 11) == [("speech", 60), ("vision", 120.1), ("namespace/solo", 1)]
    assert hours(prometheus, 0, 11, "--by=model") == [("NVIDIA L4", 101.1), ("NVIDIA H100", 80)]
    assert hours(prometheus, 0, 11, "--by", "Namespaces", "--team", " Vision") == [
        ("dev", 40),
        ("prod", 80.1),
    ]
    assert hours(prometheus, 0, 11, "--by=workload", "-n", "prod") == [
        ("prod/job/train", 80),
        ("prod/job/short", 0.1),
    ]
    parts = [dict(hours(prometheus, *part))["vision"] for part in ((0, 1.51), (1.51, 11))]
    assert sum(parts) == pytest.approx(120.1, abs=0.001)


def test_prices_are_for_each_model(prometheus):
    done = usage(prometheus, 0, 11, "--price", "0.01", "--price", "h100=0.05")
    assert [line.split() for line in done.stdout.splitlines()[2:]] == [
        ["TEAM", "BOOKED", "USED", "BURST", "WASTED", "COST"],
        ["speech", "60.00", "12.00", "0.00", "48.00", "80%", "0.60"],
        ["vision", "120.10", "86.10", "0.00", "34.00", "28%", "4.40"],
        ["namespace/solo", "1.00", "0.00", "0.00", "1.00", "100%", "0.01"],
        ["(total)", "181.10", "98.10", "0.00", "83.00", "46%", "5.01"],
    ]
    assert done.stderr == ""
    assert "NVIDIA L4" in usage(prometheus, 0, 11, "--price", "h100=0.05").stderr


def test_parked_memory_and_gpu_time_are_shown_and_never_priced(prometheus):
    (row,) = json.loads(usage(prometheus, 21.1, 23.5, "-ojson", "--price=1").stdout)["rows"]
    assert (row["parkedByteSeconds"], row["gpuSeconds"], row["cost"]) == (8 * GIB * HOUR, 900, 0)
    table = usage(prometheus, 21.1, 23.5).stdout
    assert all(text in table for text in ("PARKED", "8.00", "GPU-HOURS", "~0.25")), table


def test_gaps_are_reported_in_every_format(prometheus):
    done = usage(prometheus, 11, 23, "-ojson")
    gaps = [
        (gap["node"], gap["since"][11:16], gap["until"][11:16])
        for gap in json.loads(done.stdout)["gaps"]
    ]
    assert [(node, since) for node, since, _ in gaps] == [("n3", "13:00"), (None, "20:00")]
    assert "14:00" <= gaps[0][2] <= "14:06" and gaps[1][2] == "21:00"
    assert "node n3 had pods with shares" in done.stderr
    assert "may be too low" in usage(prometheus, 11, 23).stderr
    for period, complete in (((11, 23), "false"), ((0, 11), "true")):
        rows = csv.DictReader(io.StringIO(usage(prometheus, *period, "-ocsv").stdout))
        assert {row["complete"] for row in rows} == {complete}
    empty = usage(prometheus, -48, -24)
    assert empty.returncode == 1 and "has none of Tranche's metrics" in empty.stderr


def test_names_stay_text(prometheus):
    flags = ["--by=workload", "-n", "solo"]
    assert hours(prometheus, 0, 11, *flags) == [(f"solo/{FORMULA}", 1)]
    assert "\x1b" not in usage(prometheus, 0, 11, *flags).stdout
    (row,) = csv.DictReader(io.StringIO(usage(prometheus, 0, 11, *flags, "-ocsv").stdout))
    assert (
        row["workload"].startswith('solo/=cmd|" /C calc"!A0,')
        and row["booked_gib_hours"] == "1.0000"
    )
    for flag, why in (
        ('--label=node="} or {node!="', "has none of Tranche's metrics"),
        ('--namespace=a"}', "name"),
        ("--team=visoin", 'no team "visoin" in that period; there were vision'),
    ):
        done = usage(prometheus, 0, 11, flag)
        assert done.returncode != 0 and why in done.stderr and not done.stdout


def test_an_address_is_taken_as_it_is_copied_or_the_mistake_is_named(prometheus):
    for address in (f" http://{prometheus}/ ", f"HTTP://{prometheus}/graph?g0.expr=up"):
        assert hours(address, 0, 11) == hours(prometheus, 0, 11)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, why in (
            (f"user:secret@127.0.0.1:{closed.getsockname()[1]}", "cannot reach"),
            (f"{prometheus}/grafana", "not as Prometheus does"),
            ("ftp://a b", "is not an address"),
        ):
            error = usage(address, 0, 11).stderr
            assert why in error and "secret" not in error
