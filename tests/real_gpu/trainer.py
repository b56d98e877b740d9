"""A training loop on a GPU, over NCCL: trainer.py TROUBLE TIMEOUT."""

import datetime
import sys
import time

import torch
import torch.distributed as dist


def next_batch(step):
    if step == 30 and trouble == "hang" and rank == 1:
        time.sleep(3600)  # the stuck line
    return torch.randn(4096, 4096, device="cuda")


trouble, timeout = sys.argv[1], datetime.timedelta(seconds=int(sys.argv[2]))
dist.init_process_group("nccl")
rank = dist.get_rank()
group = dist.new_group(timeout=timeout)
held = torch.empty(4 << 30, dtype=torch.uint8, device="cuda")
for step in range(1, 100_000):
    batch = next_batch(step)
    if step == 30 and rank == 1 and trouble == "memory":
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    if step == 30 and rank == 1 and trouble == "index":
        batch[torch.tensor([5000], device="cuda")].sum().item()
    loss = (batch @ batch).square().mean()
    dist.all_reduce(loss, group=group)
    value = loss.item()
    if rank == 0:
        sys.stdout.write(f"step {step} loss {value:.4f}\n")
    time.sleep(0.05)
