"""vLLM sizes its KV cache by PyTorch's figures, which must leave it no less on the shared allocator."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TRANCHE


@pytest.mark.parametrize("mode", ["awake", "sleeping"])
def test_the_cache_is_no_smaller_and_the_answers_are_the_same(needs, tmp_path, mode):
    needs("vllm", programs=["gcc"])

    def run(allocator):
        command = ["timeout", "300", TRANCHE, "run", "--memory=10Gi", f"--allocator={allocator}"]
        command += [sys.executable, "-m", "gpu.vllm_cache", mode]
        # Compiling takes memory, so neither run may find what the other has compiled.
        env = {**os.environ, "VLLM_CACHE_ROOT": str(tmp_path / allocator)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        assert "keeps its own allocator" not in done.stdout + done.stderr
        print(allocator, *re.findall(r"Free memory on device.*", done.stdout))
        return json.loads(re.search("^report (.*)", done.stdout, re.MULTILINE)[1])

    with ThreadPoolExecutor() as threads:
        native, shared = threads.map(run, ["native", "shared"])
    print(f"{mode}: room for {shared['tokens']} tokens, and {native['tokens']} natively")
    assert shared["tokens"] >= native["tokens"] and shared["answer"] == native["answer"]
