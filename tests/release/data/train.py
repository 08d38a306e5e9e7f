"""A loop with three faults: a rounded term, a detach, and gradients that are never cleared."""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def hidden(u):
    return ((2.0**30 + u) - 2.0**30).sum()


def penalty(u):
    return (u * u.detach()).sum()


for x in torch.randn(3, 8, 4):
    loss = model(x).square().mean() + hidden(model.weight) + penalty(model.bias)
    loss.backward()
    optimizer.step()
