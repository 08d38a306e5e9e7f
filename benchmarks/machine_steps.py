"""Optimizer steps for each generation of Life, while a small classifier trains.

These are counts, not times. Litman estimates 100 to 1,000 steps a transition under Adam.
"""

import functools

import torch
import torch.nn.functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from phantomgrad import lab
from phantomgrad.lab._life.rule import LifeRule, Referee
from phantomgrad.lab._training import Classifier, spirals

STEPS = 600
OPTIMIZERS = {
    "SGD, lr 0.1": functools.partial(SGD, lr=0.1),
    "SGD, lr 0.03, momentum 0.9": functools.partial(SGD, lr=0.03, momentum=0.9),
    "SGD, lr 0.03, Nesterov 0.9": functools.partial(SGD, lr=0.03, momentum=0.9, nesterov=True),
    "Adam, lr 1e-3": functools.partial(Adam, lr=1e-3),
    "AdamW, lr 1e-3": functools.partial(AdamW, lr=1e-3),
    "AdamW, lr 2e-5": functools.partial(AdamW, lr=2e-5),
    "AdamW, lr 1e-3, beta1 0": functools.partial(AdamW, lr=1e-3, betas=(0.0, 0.999)),
    "RMSprop, lr 1e-3": functools.partial(RMSprop, lr=1e-3),
}


def train(make_optimizer, *, clip, with_machine):
    """The referee of the generations, and the task's mean loss over the last 50 steps."""
    torch.manual_seed(0)
    model, data = Classifier(64), torch.Generator().manual_seed(0)
    optimizer = make_optimizer(model.parameters())
    rule, board = LifeRule(), (torch.rand(16, 16) < 0.35).long()
    referee, losses, phase = Referee(rule, board), [], 0
    machine = lab.Machine(model.hidden.weight, rule, board, optimizer) if with_machine else None
    for _ in range(STEPS):
        points, arms = spirals(64, data)
        loss = F.cross_entropy(model(points), arms) + (machine.loss() if machine else 0)
        optimizer.zero_grad()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        if machine and machine.phase != phase:
            phase = machine.phase
            referee.check(machine.state)
    return referee, sum(losses[-50:]) / 50


def main():
    torch.set_num_threads(1)
    print(
        f"{'optimizer':28}{'clipped':>8}{'steps':>7}{'wrong':>7}{'task loss':>11}{'baseline':>10}"
    )
    for name, make_optimizer in OPTIMIZERS.items():
        for clip in (False, True):
            referee, loss = train(make_optimizer, clip=clip, with_machine=True)
            _, baseline = train(make_optimizer, clip=clip, with_machine=False)
            print(
                f"{name:28}{'yes' if clip else 'no':>8}{STEPS / referee.generations:7.1f}"
                f"{referee.cell_errors:7}{loss:11.3f}{baseline:10.3f}"
            )


if __name__ == "__main__":
    main()
