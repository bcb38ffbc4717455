"""What a GpuMemoryQuota bounds, and what its status says."""

from harness.cluster import SIZE, container, labelled, ours, pod, quota, wrapped
from support import until


def test_a_pod_over_quota_waits_and_starts_when_the_quota_rises(team):
    team.apply(quota("tight", "6Gi", guaranteed="3Gi"), pod("first", "4Gi"))
    team.placed("first")
    team.apply(pod("second", "4Gi"))
    team.event("second", 'but quota "tight" has only 2Gi left (limit: 6Gi, booked: 4Gi)')

    def table():
        return [line.split()[:-1] for line in team.kubectl("get", "gmq").stdout.splitlines()]

    header = ["NAME", "LIMIT", "GUARANTEED", "BOOKED", "USED", "BORROWED", "WAITING", "STATE"]
    row = ["tight", "6Gi", "3Gi", "4Gi", "0", "1Gi", "1", "WithinLimit"]
    until(lambda: table() == [header, row])
    team.apply(quota("tight", "8Gi"))
    team.placed("second", seconds=15)

    team.apply(quota("tight", "1Gi"))
    status = team.quota_shows("tight", limit="1Gi", booked="8Gi", observedGeneration=3)
    assert [each["reason"] for each in status["conditions"]] == ["OverLimit"]
    assert team.staying() == {"first", "second"}
    team.apply(quota("tight", guaranteed="129Gi"))
    status = team.quota_shows("tight", observedGeneration=4)
    assert "limit" not in status and status["conditions"][1]["reason"] == "Oversubscribed"


def test_each_card_of_a_pod_is_charged(team):
    team.apply(quota("team", "4096Mi"), pod("two", "2048Mi", annotations=ours(gpus="2")))
    team.placed("two")
    team.quota_shows("team", booked="4Gi")
    team.apply(pod("more", "256Mi"))
    team.event("more", 'quota "team" has none left')


def test_all_quotas_apply_in_any_order_and_after_a_restart(plane, team, rival):
    """The tightest quota decides, whichever was created first."""
    quotas = [quota("tight", "1000Mi"), quota("loose", "5000Mi")]
    for each, order in ((team, quotas), (rival, quotas[::-1])):
        each.apply(*order, pod("p", "3000Mi"))
        each.event("p", 'quota "tight" has only 1000Mi left')
    team.kubectl("delete", "gmq", "loose")
    plane.restart_operator()
    for each in (team, rival):
        each.apply(pod("small", "1000Mi"))
        each.placed("small")
        assert each.staying() == {"small"}


def test_fractions_are_charged_in_bytes_of_their_card(team):
    """Two containers with 40% of an 80Gi card each count as 64Gi, with or without an init one."""
    sizes = {f"gpu-memory.tranche.dev/{name}": "40%" for name in ("app", "peer")}
    both = {"node": "node2", "annotations": sizes, "containers": [container(), container("peer")]}
    init = container("init", command=["true"])
    team.apply(quota("q", "48Gi"), pod("plain", **both), pod("init", initContainers=[init], **both))
    for name in ("plain", "init"):
        team.event(name, 'needs 64Gi of GPU memory, but quota "q" has only 48Gi left')
    assert not team.staying()


def test_selectors_choose_what_counts(team):
    batch = quota("batch", "2Gi", podSelector={"matchLabels": {"batch": True}})
    small = quota("small", "12.5%", gpuSelector={"models": ["24gb"]})
    large = quota("large", "50%", gpuSelector={"nodeLabels": {"kubernetes.io/hostname": "node2"}})
    team.apply(batch, small, large, pod("a", "4Gi"), pod("b", "4Gi"))
    team.apply(labelled(pod("c", "4Gi"), batch="true"))
    team.event("c", 'quota "batch" has only 2Gi left')
    team.quota_shows("small", limit="6Gi", booked="4Gi")
    team.quota_shows("large", limit="40Gi", booked="4Gi")
    team.quota_shows("batch", booked="0", waitingPods=1)


def test_a_default_and_a_maximum_for_each_pod(team):
    assert "has a perPod.default" in team.refusal(pod("p", "default"))
    warned = team.apply(wrapped("Job", pod("p", "default")), dry_run=True).stderr
    assert "Warning" in warned and "has a perPod.default" in warned

    web = {"podSelector": {"matchLabels": {"part": "web"}}}
    team.apply(
        quota("all", perPod={"default": "3 gi", "max": "10Gi"}),
        quota("web", perPod={"default": 0.25}, **web),
        pod("plain", "Default "),
        labelled(pod("web", "default"), part="web"),
    )
    assert (team.placed("plain"), team.placed("web")) == (3072, 6144)
    assert team.get("pod", "plain")["metadata"]["annotations"][SIZE] == "3Gi"
    for large in (pod("p", "11Gi"), pod("p", "6Gi", annotations=ours(gpus="2")), pod("p", "50%")):
        assert 'quota "all" allows a pod at most 10Gi' in team.refusal(large)
    team.apply(pod("fraction", "25%", node="node2"), quota("other", perPod={"default": "1Gi"}))
    team.event("fraction", 'needs 20Gi of GPU memory, but quota "all" allows a pod at most 10Gi')
    team.quota_shows("other", observedGeneration=1)
    assert '3Gi in quota "all" but 1Gi in quota "other"' in team.refusal(pod("p", "default"))


def test_bad_quotas_are_refused(team):
    expression = {"key": "a", "operator": "In"}
    for spec, why in [
        ({}, "set at least one of"),
        ({"limit": "1 tb", "guaranteed": "1000 GiB"}, "guaranteed is more than limit"),
        ({"limit": "25 %", "guaranteed": ".5"}, "guaranteed is more than limit"),
        ({"perPod": {"default": "2Gi", "max": "2G"}}, "default is more than max"),
        ({"perPod": {"default": "100Mi"}}, "spec.perPod.default"),
        ({"guaranteed": 40}, "write 40Gi for an amount or 40% for a fraction"),
        ({"limit": "1Gi", "podSelector": {"matchExpressions": [expression]}}, "values"),
        ({"limit": "1Gi", "gpuSelector": {"models": ["A100, H100"]}}, "spec.gpuSelector.models[0]"),
        ({"limit": "1Gi", "guarantee": "1Gi"}, "unknown field"),
    ]:
        assert why in team.refusal(quota("q", **spec))
    for limit, guaranteed in [("1Gi", "1024 MiB"), ("0.5", "50%"), ("1%", "9Ti"), ("1Gi", 0)]:
        team.apply(quota("q", limit, guaranteed=guaranteed), dry_run=True)


def test_a_pod_on_a_dead_node_gives_its_quota_back_and_keeps_its_card(plane, team):
    team.apply(quota("q", "20Gi"), wrapped("Deployment", pod("api", "20Gi")))
    (old,) = until(team.staying)
    assert team.get("pod", old)["spec"]["nodeName"] == "node1"
    plane.kubelets.dead.add("node1")
    team.kubectl("cordon", "node1")
    team.kubectl("delete", "pod", old, "--wait=false")
    (new,) = until(team.staying)
    assert team.get("pod", new)["spec"]["nodeName"] == "node2"
    team.quota_shows("q", booked="20Gi", waitingPods=0)

    team.kubectl("uncordon", "node1")
    team.apply(quota("q", "80Gi"), pod("both", "5Gi", node="node1", annotations=ours(gpus="2")))
    team.event("both", "the most free on each of 2 cards is 4Gi")
    plane.kubelets.dead.clear()
    team.kubectl("delete", "pod", old, "--force")
    assert team.placed("both") == 5120


def test_a_gpu_node_that_cannot_be_read_is_out_and_shrinks_no_quota(plane, team):
    team.apply(quota("q", "25%"))
    team.quota_shows("q", limit="32Gi")
    use = {"namespace": "a", "name": "a", "uid": "a", "grants": [], "revision": 1 << 32}
    plane.report("node2", pods=[use])
    team.apply(pod("p", "20Gi"))
    assert team.placed("p") == 20480
    team.quota_shows("q", limit="32Gi", booked="20Gi")


def test_a_namespaces_users_can_read_its_quota_and_not_change_it(team):
    team.apply(quota("q", "1Gi"))
    team.kubectl("create", "rolebinding", "owner", "--clusterrole=admin", "--user=owner")
    until(lambda: "q" in team.kubectl("--as=owner", "get", "gmq", check=False).stdout)
    for attempt in (["delete"], ["patch", "--type=merge", "-p", '{"spec": {"limit": "9Gi"}}']):
        assert "Forbidden" in team.kubectl("--as=owner", *attempt, "gmq", "q", check=False).stderr
