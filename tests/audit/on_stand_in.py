"""Audit on the stand-in accelerator, and print what came of it. test_devices.py runs this."""

import json
import warnings

import torch
from audit import kit, stand_in, test_backward_pass, test_rounding, test_wrong_backward
from torch import nn
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg
from phantomgrad._record import budget

DEVICE = stand_in.DEVICE
PROGRAMS = """
    large_constant in_bfloat16 inside_an_exponential variance_far_from_zero slopes_at_a_kink
    already_fitted kahan_sum tensor_hook new_dropout_mask checkpoints_of_both_kinds
    underflow_in_float8 one_percent_off root_by_bisection cholesky_of_a_triangle repeated_index
    safer_than_autograd
""".split()  # noqa: SIM905


def rules(report):
    return [finding.rule for finding in report.findings] + [u.reason for u in report.unchecked]


def verdicts():
    for module in (test_rounding, test_backward_pass, test_wrong_backward):
        for item in (*module.programs.faults, *module.programs.sound):
            if kit.name_of(item) in PROGRAMS:
                net, program = kit.Net().to(DEVICE), getattr(item, "program", item)
                net.start = net.start.to(DEVICE)

                def loss(net=net, program=program):
                    with DEVICE:
                        return program(net)

                expected = [] if item is program else [item.rule]
                yield kit.name_of(item), (rules(pg.audit(loss, net)), expected)


def deep(layers):
    """A checkpointed residual network with dropout, and its loss."""
    blocks = [(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout()) for _ in range(layers)]
    model = nn.ModuleList(nn.Sequential(*block) for block in blocks).to(DEVICE)
    x = torch.randn(32, 16, device=DEVICE)

    def loss():
        h = x
        for block in model:
            h = h + checkpoint(block, h, use_reentrant=False)
        return h.square().mean()

    return model, loss


def waits(layers):
    model, loss = deep(layers)
    stand_in.waits.clear()
    report = pg.audit(loss, model)
    return len(stand_in.waits), rules(report)


def train(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        (loss() + ((2.0**30 + model[0][1].bias[0]) - 2.0**30)).backward()
        optimizer.step()
    return [weight.tolist() for weight in model.parameters()]


def watched():
    state = torch.standin.get_rng_state()
    torch.manual_seed(0)
    plain = train(*deep(2))
    torch.standin.set_rng_state(state)
    torch.manual_seed(0)
    with pg.watch(every=1) as watcher:
        weights = train(*deep(2))
    return weights == plain, len(watcher.report.timeline.audited), rules(watcher.report)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    budget.SMALL = 0
    result = {"verdicts": dict(verdicts()), "waits": [waits(2), waits(24)], "watched": watched()}
    print(json.dumps(result))
