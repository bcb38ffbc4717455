"""What an API server has been asked."""

from collections import Counter

from harness.api import counters

WRITES = ("POST", "PUT", "PATCH", "DELETE", "APPLY")


def writes(api):
    """How many writes it has had, by verb and resource. Those that failed count too."""
    found = Counter()
    for labels, count in counters(api.call("GET", "/metrics"), "apiserver_request_total"):
        if labels["verb"] in WRITES:
            name = f"{labels['verb']} {labels['resource']}/{labels['subresource']}"
            found[name.rstrip("/")] += int(count)
    return found
