"""Asks vLLM servers for completions, all at once: vllm_client.py SECONDS CALLERS REST ADDRESS...

Each caller rests for REST seconds after an answer.
For each server, it prints the seconds that each request took. One that fails, or comes back short, ends it.
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TOKENS = 64
REQUEST = {
    "model": "random",
    "prompt": "w5 w6 w7 w8 " * 16,
    "max_tokens": TOKENS,
    "ignore_eos": True,
}


def ask_until(deadline, rest, address):
    body, headers = json.dumps(REQUEST).encode(), {"Content-Type": "application/json"}
    request, times = urllib.request.Request(f"http://{address}/v1/completions", body, headers), []
    while (began := time.monotonic()) < deadline:
        with urllib.request.urlopen(request, timeout=60) as response:
            answer = json.load(response)
        assert answer["usage"]["completion_tokens"] == TOKENS and answer["choices"][0]["text"], (
            answer
        )
        times.append(time.monotonic() - began)
        time.sleep(rest)
    return times


if __name__ == "__main__":
    end, callers = time.monotonic() + float(sys.argv[1]), int(sys.argv[2])
    rest, addresses = float(sys.argv[3]), sys.argv[4:]
    with ThreadPoolExecutor(callers * len(addresses)) as threads:
        calls = [
            [threads.submit(ask_until, end, rest, to) for _ in range(callers)] for to in addresses
        ]
    print(json.dumps([[took for call in each for took in call.result()] for each in calls]))
