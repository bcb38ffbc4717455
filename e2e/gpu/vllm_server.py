"""Runs `vllm serve` on a Llama of random weights, which needs no download: vllm_server.py FRACTION."""

import os
import sys

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

MODEL, WORDS = "/tmp/model", 32000

LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=WORDS,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    dtype="bfloat16",
).save_pretrained(MODEL)
words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(MODEL)

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # These would be built with nvcc as the server starts.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
options = ["--load-format=dummy", "--served-model-name=random", "--max-num-seqs=32"]
options += ["--disable-uvicorn-access-log", f"--gpu-memory-utilization={sys.argv[1]}"]
os.execv(
    sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *options]
)
