"""A classifier with quantised features, and two bugs. docs/tutorial.md finds them."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(256, 8)
y = (x[:, 0] * x[:, 1] > 0).long()

body, head = torch.nn.Linear(8, 32), torch.nn.Linear(32, 2)
optimizer = torch.optim.Adam(body.parameters(), lr=0.02)


def quantise(h):
    return h + ((h * 8).round() / 8 - h).detach()


for step in range(201):
    logits = head(quantise(body(x).tanh()))
    penalty = body.weight.data.square().sum()
    loss = F.cross_entropy(logits, y) + 1e-4 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")
