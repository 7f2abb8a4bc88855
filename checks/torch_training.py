"""Trains a tiny model with DistributedDataParallel on the CPU. real_torch_reproduce.py runs it under torchrun.

It knows nothing of fleetctl. Usage: torch_training.py FAULT HOST, where HOST is the one that has the fault, or `all`.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

STEPS = 6
FAULTY_STEP = 3
# A step mostly waits, as for a GPU, so that other work on the machine hardly changes its time.
STEP_S = 0.2
SLOWDOWN = 1.5


def load_batch(fault: str | None, step: int) -> torch.Tensor:
    if fault == "stuck" and step == FAULTY_STEP:
        print("stuck now", flush=True)
        time.sleep(3600)
    return torch.randn(8, 4)


def main() -> None:
    planted, host = sys.argv[1:]
    fault = planted if host in ("all", os.uname().nodename) else None
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    layer = torch.nn.Linear(4, 1)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    rate = 1e30 if fault == "wrong-rate" else 0.01
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    if fault == "corrupt":
        # The all-reduce spreads this to every rank, so no rank's output shows where it began.
        layer.weight.register_hook(lambda gradient: gradient * float("nan"))

    for step in range(STEPS):
        began = time.monotonic()
        loss = model(load_batch(fault, step)).square().mean()
        if not torch.isfinite(loss):
            sys.exit(f"step {step}: loss is nan")
        time.sleep(STEP_S * (SLOWDOWN if fault == "slow" else 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}, step time {time.monotonic() - began:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
