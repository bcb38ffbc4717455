"""Trains a small model under torch.compile, and reports how it went and which driver it had."""

import json
import os
import re
from pathlib import Path

import torch

torch.manual_seed(0)
layers = (
    torch.nn.Linear(256, 1024),
    torch.nn.GELU(),
    torch.nn.LayerNorm(1024),
    torch.nn.Linear(1024, 8),
)
model = torch.nn.Sequential(*layers).cuda()
optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
batch, labels = torch.randn(512, 256, device="cuda"), torch.randint(8, (512,), device="cuda")


def loss_of(batch):
    return torch.nn.functional.cross_entropy(model(batch), labels)


eager, compiled, losses = loss_of(batch).item(), torch.compile(loss_of, fullgraph=True), []
for _ in range(20):
    loss = compiled(batch)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    losses.append(loss.item())

report = {
    "eager": eager,
    "losses": losses,
    "total": torch.cuda.mem_get_info()[1],
    "kernels": len(list(Path("/tmp").rglob("triton_*.cubin"))),
    "drivers": sorted(set(re.findall(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text()))),
    "cache": os.popen("/sbin/ldconfig -p").read(),
}
print("report", json.dumps(report))
