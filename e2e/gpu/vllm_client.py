"""Asks vLLM servers for completions, all at once: vllm_client.py SECONDS ADDRESS...

It prints the tokens that each gave. A request that fails, or comes back short, ends it.
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

CALLERS, TOKENS = 16, 64
REQUEST = {
    "model": "random",
    "prompt": "w5 w6 w7 w8 " * 16,
    "max_tokens": TOKENS,
    "ignore_eos": True,
}


def ask_until(deadline, address):
    body, headers = json.dumps(REQUEST).encode(), {"Content-Type": "application/json"}
    request, tokens = urllib.request.Request(f"http://{address}/v1/completions", body, headers), 0
    while time.monotonic() < deadline:
        with urllib.request.urlopen(request, timeout=60) as response:
            answer = json.load(response)
        assert answer["usage"]["completion_tokens"] == TOKENS and answer["choices"][0]["text"], (
            answer
        )
        tokens += TOKENS
    return tokens


end, addresses = time.monotonic() + float(sys.argv[1]), sys.argv[2:]
with ThreadPoolExecutor(CALLERS * len(addresses)) as threads:
    calls = [[threads.submit(ask_until, end, to) for _ in range(CALLERS)] for to in addresses]
print(json.dumps([sum(call.result() for call in each) for each in calls]))
