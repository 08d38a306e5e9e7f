"""A tensor-parallel block in Megatron's layout, with one bug. docs/ranks.md finds it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Copy(torch.autograd.Function):
    """Where a replicated value enters the parallel region: the gradients are summed."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.contiguous().clone())
        return grad


class Reduce(torch.autograd.Function):
    """Where the partial results leave it: the results are summed."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self, rank, ranks):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 2)
        torch.manual_seed(1 + rank)  # each rank has its own slices
        self.gate, self.up = nn.Linear(16, 32 // ranks), nn.Linear(16, 32 // ranks)
        self.down = nn.Linear(32 // ranks, 16, bias=False)

    def forward(self, x):
        hidden = self.stem(x)
        gate = self.gate(Copy.apply(hidden))
        up = self.up(hidden)
        hidden = hidden + Reduce.apply(self.down(F.silu(gate) * up))
        return self.head(hidden)


dist.init_process_group("gloo")
torch.manual_seed(0)
batches = torch.randn(40, 64, 8)
model = Model(dist.get_rank(), dist.get_world_size())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for step, x in enumerate(batches):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), (x[:, 0] * x[:, 1] > 0).long())
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 13 == 0:
        print(f"step {step} loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
