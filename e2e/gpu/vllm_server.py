"""Runs `vllm serve` on a Llama of random weights, which needs no download: vllm_server.py FRACTION [SIZE]."""

import os
import sys

from gpu.vllm_model import prepare

model = prepare(*sys.argv[2:])
options = ["--load-format=dummy", "--served-model-name=random", "--max-num-seqs=32"]
options += ["--disable-uvicorn-access-log", f"--gpu-memory-utilization={sys.argv[1]}"]
os.execv(
    sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
)
