"""Serves a language model with random weights: model_server.py PORT. `hog` runs out of memory instead."""

import itertools
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

BATCH, PROMPT, ANSWER = 16, 128, 32


def hog():
    for number in itertools.count(1):
        blocks = []
        try:
            while True:
                blocks.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            print("out of memory", number, flush=True)
        del blocks
        torch.cuda.empty_cache()


def serve(port):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4, pad_token_id=0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).eval()

    def generate():
        prompts = torch.randint(3, config.vocab_size, (BATCH, PROMPT), device="cuda")
        length = {"min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
        texts = model.generate(prompts, attention_mask=torch.ones_like(prompts), **length)
        return texts[:, PROMPT:].cpu().numel()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens = generate()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(tokens).encode())

        def log_message(self, *_):
            pass

    generate()
    server = HTTPServer(("", port), Handler)
    print("ready", flush=True)
    server.serve_forever()


if sys.argv[1] == "hog":
    hog()
serve(int(sys.argv[1]) if sys.argv[1].isdigit() else 8000)
