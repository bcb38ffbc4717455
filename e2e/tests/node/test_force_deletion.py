"""A pod that is deleted by force leaves the API server before it leaves its card."""

from harness.cluster import container, pod


def test_a_waiting_pod_starts_only_once_a_force_deleted_one_has_exited(team):
    # As a container's first process, the shell gets no signal that it has no handler for.
    slow = container(command=["sh", "-c", "gpu-hold 69Gi; true"])
    team.apply(pod("slow", "70Gi", containers=[slow], terminationGracePeriodSeconds=8))
    team.held("slow")
    team.apply(pod("next", "70Gi", "69Gi", restartPolicy="Never"))
    team.event("next", "the most free on one card")
    team.kubectl("delete", "pod", "slow", "--force", "--grace-period=0")
    assert team.held("next") == (69 * 1024, 70 * 1024)
