"""A pod that abuses the one file that it can write."""

import time

import pytest

from harness.api import counters
from harness.cluster import python_pod, scrape, unguarded_pod
from support import until

ABUSE = """
import errno, fcntl, os, struct, time
ledger = os.open("/.tranche/pool/ledger", os.O_RDWR)
for grow in (lambda: os.posix_fallocate(ledger, 0, 1 << 30), lambda: [os.pwrite(ledger, b"x" * 4096, at << 12) for at in range(200, 999)]):
    try:
        grow()
    except OSError as error:
        print(errno.errorcode[error.errno])
os.ftruncate(ledger, 0)
os.pwrite(ledger, b"tranche-ledger 1" + b"\\xff" * (135168 - 16), 0)
os.ftruncate(ledger, 1 << 40)
fcntl.lockf(ledger, fcntl.LOCK_EX, 1, 0)
for at in range(20000, 0, -1):
    fcntl.lockf(ledger, fcntl.LOCK_EX, 1, 200000 + 2 * at)
print("done")
time.sleep(999)
"""


@pytest.mark.slow
def test_a_pod_can_neither_fill_the_disk_nor_stall_the_agent_through_its_ledger(kubernetes, team):
    team.apply(python_pod("abuser", ABUSE, node="node2"))
    assert until(lambda: "done" in (said := team.logs("abuser")) and said).split() == [
        "ENOSPC",
        "ENOSPC",
        "done",
    ]
    team.resize("abuser", "1Gi")
    until(lambda: f" {1 << 30}\n" in team.run_in("abuser", "cat", "/.tranche/pool/limit").stdout)
    team.apply(unguarded_pod("cheat", "1Gi", "2Gi", node="node2"))
    team.event("cheat", "evicted for staying over")
    time.sleep(1)
    assert max(age for _, age in counters(scrape(kubernetes), "tranche_audit_age_seconds")) < 10
    assert "abuser" in str(team.get("gpunode", "node2")["status"]["pods"])
    assert "abuser" in team.tranche("top").stdout and team.why("abuser", "has hit its limit")
