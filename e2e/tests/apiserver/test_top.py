"""`tranche top`."""

import json
import os
import re
from datetime import UTC, datetime, timedelta

from harness.cluster import cluster, placement, pod, quota
from support import GIB, MIB, TRANCHE, until


def use_of(team, name, used, peak, refusals=0):
    """What an agent would report of a pod, given in MiB."""
    team.placed(name)
    found = team.get("pod", name)
    uuid, limit = placement(found)["app"]
    figures = {"usedBytes": used * MIB, "peakBytes": peak * MIB, "refusals": refusals}
    grants = [{"pool": 0, "uuid": uuid, "limitBytes": limit, **figures}]
    uid = found["metadata"]["uid"]
    return {"namespace": team.name, "name": name, "uid": uid, "revision": 0, "grants": grants}


def look(team):
    return json.loads(team.tranche("top", "-ojson", "--suggest-after=0").stdout)


def make_ready(team, name):
    """As of a minute ago."""
    since = (datetime.now(UTC) - timedelta(minutes=1)).strftime("%FT%TZ")
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": since}
    until(lambda: team.phase(name) == "Running")
    team.api.call("PATCH", f"{team.path}/pods/{name}/status", {"status": {"conditions": [ready]}})


def test_it_shows_pods_queues_and_quotas(plane, team, rival):
    sizes = {"idle": "20Gi", "greedy": "4Gi"}
    team.apply(quota("team", "30Gi"), *(pod(*each, node="node2") for each in sizes.items()))
    rival.apply(pod("other", "1Gi", node="node1"))
    uses = [use_of(team, "idle", 1152, 3200), use_of(team, "greedy", 1152, 1152, refusals=2)]
    plane.report("node2", pods=uses)
    make_ready(team, "idle")
    team.apply(pod("late", "8Gi"))
    team.quota_shows("team", used="2304Mi", waitingPods=1)

    view = look(team)
    assert view["waiting"][0]["why"] == (
        'the pod needs 8Gi of GPU memory, but quota "team" has only 6Gi left '
        "(limit: 30Gi, booked: 24Gi)"
    )
    figures = [view["quotas"][0][key] for key in ("limitBytes", "bookedBytes", "refusals")]
    assert figures == [30 * GIB, 24 * GIB, 2]

    table = team.tranche("top", "--suggest-after", "1s").stdout
    assert re.search(
        r"idle +node2 +GPU-\w{8} +██▒▒·{16} +1.1Gi +3.1Gi +20Gi +0 +could shrink to 4Gi\n", table
    ), table
    assert "other" not in table and "\x1b" not in table
    assert "could shrink" not in team.tranche("top").stdout
    assert re.search(f"{rival.name} +other", team.tranche("top", "-A").stdout)
    plugin = ["env", f"PATH={TRANCHE.parent}:{os.environ['PATH']}", "kubectl", "tranche"]
    assert "greedy" in cluster("on", "control", *plugin, "-n", team.name, "top").stdout
    watch = f"{TRANCHE} top -Aw -ojson | head -n 2"
    watched = cluster("on", "control", "sh", "-c", watch).stdout
    assert len([json.loads(line) for line in watched.splitlines()]) == 2


def test_a_pod_that_has_not_used_its_card_gets_no_suggestion(plane, team):
    team.apply(pod("p", "20Gi", node="node2"))
    plane.report("node2", pods=[use_of(team, "p", 0, 0)])
    make_ready(team, "p")
    assert look(team)["pools"][0]["suggestedBytes"] is None


def test_a_node_that_is_not_ready_is_not_shown_as_healthy(plane, team):
    team.apply(pod("p", "4Gi", node="node2"))
    plane.report("node2", pods=[use_of(team, "p", 1024, 1024)])
    lost = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    plane.call("PATCH", "/api/v1/nodes/node2/status", lost)
    view = look(team)
    assert view["notes"] == ["node2: the node is NotReady"]
    assert [card["node"] for card in view["cards"] if card["problem"]] == ["node2"]
    assert view["pools"][0]["usedBytes"] is None
    assert "no GPU memory problem" not in team.why("p", "the node is NotReady")


def test_kubectls_flags_work_and_a_team_sees_what_it_may(team):
    team.apply(pod("mine", "2Gi"))
    team.placed("mine")
    team.kubectl(
        "create",
        "rolebinding",
        "ann",
        "--clusterrole=view",
        "--serviceaccount",
        f"{team.name}:default",
    )
    token = team.kubectl("create", "token", "default").stdout.strip()
    state = os.environ["CLUSTER_DIR"]
    by_hand = ["--kubeconfig=/dev/null", "-s", "10.200.0.1", "--token", token]
    for flags in (
        ["--as", f"system:serviceaccount:{team.name}:default", "--context=c"],
        [*by_hand, "--certificate-authority", f"{state}/ca.crt"],
        [*by_hand, "--insecure-skip-tls-verify", "--request-timeout=9"],
    ):
        shown = team.tranche("top", *flags).stdout
        assert re.search(r"mine .* - +- +2Gi", shown) and "tranche-observer" in shown
        said = team.tranche("why", "mine", *flags).stdout
        assert "has no GPU memory problem.\n  Its limit is 2Gi on card GPU-" in said
        assert "forbidden" in team.tranche("top", "-A", *flags, check=False).stderr
    for flags, why in (
        (by_hand, "cannot reach https://10.200.0.1: invalid peer certificate"),
        (["--context=nope"], "nope"),
        (["--kubeconfig=/nowhere"], "/nowhere"),
    ):
        assert why in team.tranche("top", *flags, check=False).stderr
