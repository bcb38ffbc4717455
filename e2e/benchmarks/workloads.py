"""PyTorch workloads with random weights, whose tensors change in size from step to step.

Each function makes its model, and gives a function that runs a numbered step on a batch of some size.
Step 0 is a small one, and step `STEPS - 1` is the largest.
"""

import random

import torch
import torchvision
import transformers

STEPS = 30


def length_at(step, shortest, longest):
    ends = {0: shortest, STEPS - 1: longest}
    return ends.get(step) or random.Random(step).randint(shortest, longest)


def training(model, loss_of):
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def run(step, batch):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(step, batch)
        loss.backward()
        optimiser.step()

    return run


def language_training(model, shortest, longest):
    def loss_of(step, batch):
        shape = batch, length_at(step, shortest, longest)
        tokens = torch.randint(model.config.vocab_size, shape)
        return model(tokens, labels=tokens, use_cache=False).loss

    return training(model, loss_of)


def llama(key_value_heads):
    """It has 1.1 to 1.3 billion parameters."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = transformers.LlamaConfig(num_key_value_heads=key_value_heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt2():
    return language_training(transformers.GPT2LMHeadModel(transformers.GPT2Config()), 64, 1024)


def checkpointing():
    model = llama(4)
    model.gradient_checkpointing_enable()
    return language_training(model, 256, 2048)


def generation():
    """Step 0 reads a prompt. Each other adds four tokens to the KV cache, one at a time."""
    model, caches = llama(32).eval(), []

    @torch.no_grad()
    def run(step, batch):
        if step == 0:
            caches[:] = [transformers.DynamicCache()]
        for count in [32] if step == 0 else [1] * 4:
            tokens = torch.randint(model.config.vocab_size, (batch, count))
            model(tokens, past_key_values=caches[0], logits_to_keep=1)

    return run


def convolutions():
    model = torchvision.models.resnet50()

    def loss_of(step, batch):
        side = 32 * length_at(step, 5, 16)
        return model(torch.randn(batch, 3, side, side)).float().square().mean()

    return training(model, loss_of)
