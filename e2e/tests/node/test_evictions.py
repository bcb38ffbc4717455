"""What a pod gets of memory that has been reclaimed for it."""

from harness.cluster import container, pod, quota


def test_reclaimed_memory_is_free_by_the_time_its_owner_starts(team, rival):
    slow_to_leave = container(command=["sh", "-c", "gpu-hold 79Gi & sleep 999"])
    team.apply(quota("q", guaranteed="40Gi"))
    rival.apply(
        pod("borrower", "80Gi", containers=[slow_to_leave], terminationGracePeriodSeconds=3)
    )
    rival.held("borrower")
    team.apply(pod("owner", "30Gi", "29Gi", restartPolicy="Never"))
    assert team.held("owner") == (29 * 1024, 30 * 1024)
