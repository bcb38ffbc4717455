"""A manifest that was written for another project, as its container sees it."""

import pytest

from harness.cluster import container, operator_settings, pod


@pytest.mark.slow
def test_a_hami_manifest_runs_with_its_size(kubernetes, team):
    app = container(
        resources={"limits": {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000}},
        env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
    )
    with operator_settings(kubernetes, "peers.hami=true"):
        team.apply(pod("p", containers=[app]))
        assert team.held("p") == (1, 3000)
