"""Trains one expert layer that is spread over all ranks: with NCCL on GPUs, and otherwise with gloo.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist

# The optimizer would import this later, and its default arguments would then keep the group's threads alive at exit.
import torch.distributed.nn

import gemmsmith as gs
from gemmsmith.torch import expert_parallel_moe

TOKENS, HIDDEN, INNER, EXPERTS_PER_RANK, TOP_K = 256, 64, 128, 4, 2


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # All ranks have the same router, and their own experts and tokens.
    router = torch.nn.Parameter(torch.randn(ranks * EXPERTS_PER_RANK, HIDDEN) * HIDDEN**-0.5)
    torch.manual_seed(1 + rank)
    w_in = torch.nn.Parameter(torch.randn(EXPERTS_PER_RANK, HIDDEN, 2 * INNER) * HIDDEN**-0.5)
    w_out = torch.nn.Parameter(torch.randn(EXPERTS_PER_RANK, INNER, HIDDEN) * INNER**-0.5)
    optimizer = torch.optim.Adam([router, w_in, w_out], lr=1e-2)
    capacity = 2 * TOKENS * TOP_K // ranks

    for step in range(61):
        x = torch.randn(TOKENS, HIDDEN)
        ids, weights = gs.route(x @ router.T, TOP_K)
        y, dropped = expert_parallel_moe(x, ids, weights, w_in, w_out, capacity=capacity)
        loss = torch.nn.functional.mse_loss(y, x.abs())
        optimizer.zero_grad()
        (loss / ranks).backward()  # type: ignore[no-untyped-call]
        dist.all_reduce(router.grad)  # The experts' gradients already cover all ranks' tokens.
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {dropped.item()} slots dropped")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
