"""That the chaos run would notice a pod that ended wrongly."""

from collections import Counter

import pytest

from chaos.outcomes import EVICTED, KNOWN_FAILURES, RAN, judge, outcome
from support import MIB

GRANTED = {("GPU-a", 1000 * MIB), ("GPU-a", 2000 * MIB)}


def report(enforced, card="GPU-a", written=None):
    refusal = (
        f"tranche: refused 11264 MiB of GPU memory: 82 MiB of the {enforced} MiB limit are in use"
    )
    return f"{refusal}\ntranche-limit 1\n{card} {(written or enforced) * MIB}\nend\n"


def succeeded(message):
    state = {"terminated": {"exitCode": 0, "message": message}}
    return {"status": {"phase": "Succeeded", "containerStatuses": [{"state": state}]}}


def test_a_pod_must_have_had_the_limit_and_the_card_in_its_placement():
    assert outcome(succeeded(report(1000) + report(2000)), GRANTED) == RAN
    for wrong in ("", report(1000) + report(999), report(1000, "GPU-b"), report(999, written=1000)):
        assert outcome(succeeded(wrong), GRANTED).startswith("WRONG LIMIT")


def test_only_a_few_pods_may_fail_and_only_for_known_reasons():
    def refused(message):
        status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
        return outcome({"status": status}, GRANTED)

    known = refused("Allocate failed due to no healthy devices present")
    unknown = refused("Allocate failed due to rpc error: code = Unknown desc = which pod?")
    assert known in KNOWN_FAILURES
    judge(Counter({RAN: 933, EVICTED: 27, known: 40}), at_once=30)
    for bad in ({unknown: 1}, {known: 100}, {EVICTED: 100}):
        with pytest.raises(AssertionError):
            judge(Counter({RAN: 900, **bad}), at_once=30)
