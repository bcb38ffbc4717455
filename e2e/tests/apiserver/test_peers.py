"""Manifests that were written for other projects."""

import pytest

from harness.cluster import SIZE, container, labelled, pod, pools, wrapped
from support import until


@pytest.fixture(scope="module", autouse=True)
def switched_on(control_plane):
    peers = (f"peers.{name}=true" for name in ("hami", "kai", "volcano", "aliyun"))
    with control_plane.settings(*peers, "peers.volcanoMemoryFactor=10"):
        yield


def asking(name, limits, **options):
    return pod(name, containers=[container(resources={"limits": limits})], **options)


def test_each_is_placed_with_the_same_size(team):
    volcano = {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 250}
    model = {"annotations": {"nvidia.com/use-gputype": "80GB"}}
    kai = {"schedulerName": "kai-scheduler", "node": "node2"}
    expected = [
        (asking("hami", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000}), 3000, 2),
        (asking("percent", {"nvidia.com/gpumem-percentage": 10}, **model), 8192, 1),
        (pod("kai", annotations={"gpu-memory": "2000"}, **kai), 2000, 1),
        (pod("fraction", annotations={"gpu-fraction": "0.25"}, **kai), 20480, 1),
        (asking("volcano", volcano, schedulerName="volcano"), 2500, 1),
        (asking("aliyun", {"aliyun.com/gpu-mem": 3}), 3072, 1),
    ]
    team.apply(asking("bare", {"nvidia.com/gpu": 1}, node="node1"))
    assert team.placed("bare") == 24576
    team.kubectl("delete", "pod", "bare")
    team.apply(*(each for each, _, _ in expected))
    for each, size, cards in expected:
        name = each["metadata"]["name"]
        assert team.placed(name) == size
        assert len(pools(team.get("pod", name))[0]["cards"]) == cards

    def variables(name):
        (app,) = team.get("pod", name)["spec"]["containers"]
        return {each["name"]: each["value"] for each in app.get("env", [])}

    assert variables("kai") == variables("fraction") == {"GPU_PORTION": "1"}
    assert variables("aliyun") == {f"ALIYUN_COM_GPU_MEM_{of}": "3" for of in ("DEV", "CONTAINER")}
    assert variables("hami") == {}


@pytest.mark.parametrize("kind", ["Pod", "Deployment", "CronJob"])
def test_what_cannot_be_honoured_is_never_silent(team, kind):
    def applied(each):
        return team.apply(wrapped(kind, each), dry_run=True, check=False)

    cores = applied(asking("p", {"nvidia.com/gpumem": 2048, "nvidia.com/gpucores": 30}))
    assert cores.returncode == 0 and "nvidia.com/gpucores is ignored" in cores.stderr
    gang = applied(asking("p", {"volcano.sh/vgpu-number": 1}, schedulerName="volcano"))
    assert gang.returncode == 0 and "queues and gangs" in gang.stderr
    assert "not a plain number" in applied(asking("p", {"nvidia.com/gpumem": "4Gi"})).stderr


def test_a_queue_draws_a_warning_and_an_exempt_pod_is_left_alone(team):
    queued = labelled(pod("p", annotations={"gpu-fraction": "0.5"}), **{"kai.scheduler/queue": "a"})
    assert "use a GpuMemoryQuota" in team.apply(queued, dry_run=True).stderr
    team.apply(labelled(asking("whole", {"nvidia.com/gpu": 1}), **{"hami.io/webhook": "ignore"}))
    assert team.get("pod", "whole")["spec"]["schedulerName"] == "default-scheduler"


def test_a_manifest_that_asks_for_every_card_gets_its_share(team):
    hami = asking("p", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000})
    hami["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    assert team.apply(hami).stderr == "" and team.placed("p") == 3000
    assert "env" not in team.get("pod", "p")["spec"]["containers"][0]


def test_a_peers_pod_is_resized_like_any_other(team):
    one, two = (asking(name, {"nvidia.com/gpumem": 3000}) for name in ("one", "two"))
    one["spec"]["containers"].append(container("log"))
    two["spec"]["containers"].append({**two["spec"]["containers"][0], "name": "other"})
    team.apply(one, two)
    team.placed("one")
    for gib in (6, 2):
        team.resize("one", f"{gib}Gi")
        until(lambda: team.placed("one") == gib * 1024)  # noqa: B023
    several = team.kubectl("annotate", "pod", "two", f"{SIZE}=6Gi", check=False).stderr
    assert "gpu-memory.tranche.dev/app or gpu-memory.tranche.dev/other" in several
