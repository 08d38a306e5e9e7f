"""Watch loops on the stand-in accelerator, and print how often each step waited for it."""

import json
import warnings

import torch
from audit import stand_in
from torch import nn

import phantomgrad as pg
from phantomgrad._watch import scheduler

SETTLED, INSPECTED, STEPS = 20, (23, 24, 27), 30


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad.sign(), alpha=0.001)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), foreach=False)


def plain(model, tokens, _step):
    nn.functional.cross_entropy(model(tokens), tokens).backward()


def accumulating(model, tokens, _step):
    for part in tokens.chunk(2):
        (nn.functional.cross_entropy(model(part), part) / 2).backward()


def logging(model, tokens, step):
    output, norms = model(tokens), []
    output.register_hook(lambda gradient: norms.append(gradient.norm()))
    nn.functional.cross_entropy(output, tokens).backward()
    sum(p.grad.norm() for p in model.parameters())


def penalised(model, tokens, step):
    """The nodes of the penalty's graph are made on the device's thread."""
    hidden = model[0](tokens)
    output = model[1:](hidden)
    (slope,) = torch.autograd.grad(output.tanh().sum(), hidden, create_graph=True)
    dormant = (step < 0) * output.square().mean()
    (nn.functional.cross_entropy(output, tokens) + slope.square().mean() + dormant).backward()


def edited(model, tokens, step):
    plain(model, tokens, step)
    for p in model.parameters():
        p.grad.mul_(-1.0 if step == 21 else 1.0)


def watch(backward, optimizer_of=adamw):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 20))
    model.to(stand_in.DEVICE)
    batches, waits = torch.randint(20, (STEPS, 16)).to(stand_in.DEVICE), []
    with pg.watch(model) as watcher:
        optimizer = optimizer_of(model)
        for step, tokens in enumerate(batches):
            stand_in.waits.clear()
            optimizer.zero_grad()
            backward(model, tokens, step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
            optimizer.step()
            waits.append(len(stand_in.waits))
    report = watcher.report
    reported = [[f.rule, f.step] for f in report.findings if f.is_alarm]
    return {"waits": waits[SETTLED:], "reported": reported + [u.reason for u in report.unchecked]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scheduler._RANDOM_AUDITS = scheduler.Budget(0, 0)
    scheduler.Scheduler.inspects = lambda _, step: step in INSPECTED
    loops = {loop.__name__: watch(loop) for loop in (accumulating, logging, penalised, edited)}
    loops |= {"adamw": watch(plain), "own_optimizer": watch(plain, lambda m: Sign(m.parameters()))}
    print(json.dumps(loops))
