"""A Llama of random weights for vLLM, which needs no download."""

import os
import tempfile

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

WORDS = 32000
# A step of the small one is so short that the CPU sets its pace.
SIZES = {
    "small": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8},
    "7B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def prepare(size="small"):
    """Gives the model's folder."""
    folder = tempfile.mkdtemp()
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=WORDS,
        **SIZES[size],
        num_attention_heads=32,
        num_key_value_heads=4,
        dtype="bfloat16",
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)

    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        # These would be built with nvcc as the server starts.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_USE_DEEP_GEMM": "0",
    }
    return folder
