"""Prints the size of vLLM's KV cache, and what it generates: vllm_cache.py awake|sleeping."""

import json
import shutil
import sys

from gpu.vllm_model import prepare

if __name__ == "__main__":
    model, sleeps = prepare(), sys.argv[1] == "sleeping"
    from vllm import LLM, SamplingParams

    options = {"load_format": "dummy", "max_num_seqs": 32, "gpu_memory_utilization": 0.8}
    server = LLM(model, enable_sleep_mode=sleeps, **options)

    def generate():
        sampling = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
        return server.generate("w5 w6 w7 w8", sampling, use_tqdm=False)[0].outputs[0].token_ids

    answer = generate()
    if sleeps:
        server.sleep()
        server.wake_up()
        assert generate() == answer
    cache = server.llm_engine.vllm_config.cache_config
    server.llm_engine.engine_core.shutdown()
    shutil.rmtree(model)
    print(
        "report", json.dumps({"tokens": cache.num_gpu_blocks * cache.block_size, "answer": answer})
    )
