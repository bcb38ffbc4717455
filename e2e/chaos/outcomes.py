"""How each pod ended, and which ends are acceptable."""

import re

from harness.cluster import PARKED, pools
from support import MIB

# Exit statuses of the pods' own script.
UNLIMITED, STARVED, NO_BURST = 42, 43, 44

RAN = "ran under the limit in its placement"
WOKE = "held a burst under the limit in its placement, and made all of its calls"
REFUSED_BURST = "found no room for its burst"
EVICTED = "evicted for a guarantee"
# These pods never restart, and their containers' ends were not seen.
REBOOTED = "was running when its node rebooted"
CUT_OFF = "failed as a call to the runtime was cut off"
# What a kubelet does to the pods that it is starting when it, or the agent, is killed.
KNOWN_FAILURES = {
    "failed while no plugin was registered": (
        r"^OutOftranche\.dev/slices|^UnexpectedAdmissionError.*(no healthy devices present"
        r"|cannot allocate (unregistered|unhealthy) device|unknown Device Plugin)"
    ),
    "failed as the plugin's connection closed": (
        r"^UnexpectedAdmissionError.*rpc error: code = (Unavailable|Canceled)"
    ),
    CUT_OFF: r"^StartError.*context canceled",
}


def is_stranded(pod):
    """Whether a reboot came between the creation of a container and its start.

    The kubelet leaves such a pod Pending for ever if it never restarts (kubernetes#118321).
    """
    status = pod["status"]
    conditions = {each["type"]: each["status"] for each in status.get("conditions", [])}
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return conditions.get("PodReadyToStartContainers") == "False" and any(
        "containerID" in each and each["state"] == {"waiting": {}} for each in statuses
    )


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed") or is_stranded(pod)


def parking_state(pod):
    conditions = pod["status"].get("conditions", [])
    return next((each["reason"] for each in conditions if each["type"] == PARKED), None)


def limits(pod):
    """Each card in a pod's placement, with its limit in bytes."""
    return {(card["uuid"], card["limit"]) for pool in pools(pod) for card in pool["cards"]}


def has_own_limits(report, placed):
    """Whether the guard's refusals and the limit files in a container's report are all as placed."""
    enforced = {int(size) for size in re.findall(r"of the (\d+) MiB limit", report)}
    files = {(card, int(size)) for card, size in re.findall(r"(?m)^(GPU-\S+) (\d+)$", report)}
    return (
        bool(enforced)
        and enforced <= {limit // MIB for _, limit in placed}
        and files <= placed
        and {card for card, _ in files} == {card for card, _ in placed}
    )


def outcome(pod, placed):
    """`placed` has the limits of every placement that the pod has had."""
    status = pod["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    ends = [each["state"]["terminated"] for each in statuses if "terminated" in each["state"]]
    for end in ends:
        report = end.get("message", "")
        if end["exitCode"] == UNLIMITED:
            return f"UNLIMITED: {report}"
        if end["exitCode"] == STARVED:
            return f"DENIED ITS SHARE: {report}"
        if end["exitCode"] == NO_BURST:
            return REFUSED_BURST
        if end["exitCode"] == 0 and (total := re.match(r"held \d+ of (\d+)", report)):
            is_right = int(total[1]) in {limit // MIB for _, limit in placed}
            return WOKE if is_right else f"WRONG LIMIT: placed {sorted(placed)}, and saw {report!r}"
        if end["exitCode"] == 0 and not has_own_limits(report, placed):
            return f"WRONG LIMIT: placed {sorted(placed)}, and saw {report!r}"
    conditions = status.get("conditions", [])
    if any(each.get("reason") == "EvictionByEvictionAPI" for each in conditions):
        return EVICTED
    if is_stranded(pod):
        return REBOOTED
    if not has_ended(pod):
        return "VANISHED"
    if status["phase"] == "Succeeded" and ends:
        return RAN
    why = f"{status.get('reason', '')} {status.get('message', '')}".strip()
    why = why or ", ".join(
        f"{end.get('reason')} {end['exitCode']} {end.get('message', '')}"
        for end in ends
        if end["exitCode"]
    )
    if re.match(r"(Unknown 255|ContainerStatusUnknown 137) ", why):
        return REBOOTED
    known = (name for name, pattern in KNOWN_FAILURES.items() if re.search(pattern, why, re.DOTALL))
    return next(known, f"FAILED: {why}")


def judge(outcomes, at_once, reboots=None):
    """`outcomes` counts the pods by their ends. `at_once` of them were under way at a time.

    `reboots` is None with the device plugin. With DRA, no pod may fail for want of the agent.
    """
    allowed = KNOWN_FAILURES if reboots is None else (REBOOTED, CUT_OFF)
    unknown = [
        each for each in outcomes if each not in (RAN, WOKE, REFUSED_BURST, EVICTED, *allowed)
    ]
    assert not unknown, unknown
    assert outcomes[REFUSED_BURST] <= outcomes[WOKE], "most bursts were refused"
    assert outcomes[REBOOTED] <= (reboots or 0) * at_once
    # One in twenty, and what one unlucky kill can catch: every pod that is starting.
    few = outcomes.total() // 20 + at_once
    failed = sum(outcomes[each] for each in KNOWN_FAILURES)
    assert failed <= few, f"{failed} pods failed, and at most {few} may"
    assert outcomes[EVICTED] <= few, (
        f"{outcomes[EVICTED]} pods were evicted, and at most {few} may be"
    )
