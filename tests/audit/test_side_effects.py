"""An audit changes nothing."""

import gc
import random
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
from audit.kit import Net, assert_clean
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import phantomgrad as pg


def shaken(generator):
    class Shake(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.factor = 1 + torch.rand(u.shape, generator=generator)
            return torch.from_numpy(u.detach().numpy() * ctx.factor.numpy())

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    return Shake.apply


DRAWS = {
    "poisson": lambda h, g: h * torch.poisson(h.abs() + 1, generator=g),
    "binomial": lambda h, g: h * torch.binomial(torch.full_like(h, 5), h.detach().sigmoid(), g),
    "rrelu": lambda h, g: torch.rrelu(h, training=True, generator=g),
    "inside a kernel": lambda h, g: shaken(g)(h),
}


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_own_generator_advances_as_it_does_unwatched(draw):
    def train():
        net, generator = Net(), torch.Generator().manual_seed(0)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            phantom = (2.0**30 + net.head.bias[0]) - 2.0**30
            (net.loss(draw(net.hidden(), generator)) + phantom).backward()
            optimizer.step()
        return net.body.weight.tolist(), generator.get_state().tolist()

    plain = train()
    with pg.watch(every=1) as watcher:
        assert train() == plain
    assert [finding.rule for finding in watcher.report.findings] == ["rounding"]


def test_tensor_that_a_kernel_captures_is_written_once_for_each_call():
    net, calls = Net(), torch.zeros(())

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            calls.add_(1)
            return torch.from_numpy(2 * u.detach().numpy())

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    with pg.watch(net) as watcher:
        net.loss(Counted.apply(net.hidden())).backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert (calls, watcher.report.timeline.audited) == (1, (0,))


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("mask", None)
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.mask, self.is_ready = torch.ones(len(x), 1), True
            self.register_buffer("offset", torch.zeros(2))
        return super().forward(x) * self.mask + self.offset


def test_buffers_that_the_first_batch_fills_are_emptied_again():
    model = Cached()
    assert_clean(pg.audit(lambda: model(torch.ones(3, 4)).sum(), model))
    assert (model.mask, list(model.state_dict())) == (None, ["weight", "bias"])
    assert model(torch.ones(5, 4)).shape == (5, 2)


def test_lazy_module_is_audited_and_stays_lazy():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(affine=False), nn.Tanh())

    x, wider = torch.arange(20.0).view(5, 4).sin(), torch.arange(35.0).view(5, 7).sin()
    expected, model = build()(wider), build()
    assert_clean(pg.audit(lambda: model(x).square().sum(), model))
    report = pg.audit(lambda: model(x).sum() + ((2.0**30 + model[0].bias[0]) - 2.0**30), model)
    assert [(f.rule, f.params) for f in report.findings] == [("rounding", ["0.bias"])]
    assert model[0].has_uninitialized_params()
    assert torch.equal(model(wider), expected)


def test_warning_that_is_shown_once_stays_shown_once():
    net = Net()

    def loss():
        warnings.warn("only once", stacklevel=1)
        return net.loss() * (float(net.loss()) > 0)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            pg.audit(loss, net)
    assert [str(warning.message) for warning in shown].count("only once") == 1
    assert {warning.filename for warning in shown} == {__file__}


def test_ctrl_c_at_any_moment_leaves_everything_restored():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[0].weight.grad, x = torch.ones(4, 4), torch.randn(8, 4)

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        hooks = [(p._backward_hooks, p._post_accumulate_grad_hooks) for p in model.parameters()]
        return (
            [None if t is None else t.tolist() for t in (*tensors, torch.get_rng_state())],
            [bool(table) for pair in hooks for table in pair],
            np.random.get_state()[1].tolist(),
            dict(vars(torch.Tensor)),
            (_get_current_dispatch_mode(), torch.is_grad_enabled(), list(warnings.filters)),
            signal.getsignal(signal.SIGINT),
        )

    def audit_until(call):
        """How many calls the audit made, or None if it was interrupted."""
        calls = 0

        def count(*_):
            nonlocal calls
            if (calls := calls + 1) == call:
                signal.raise_signal(signal.SIGINT)

        sys.settrace(count)
        try:
            pg.audit(lambda: model(x).square().mean(), model)
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
        return calls

    audit_until(None)
    # Finalizers of earlier tests' garbage would add calls, and swallow an interrupt.
    gc.collect()
    before, total = state(), min(audit_until(None) for _ in range(2))
    for call in random.Random(0).sample(range(1, total), 60):
        assert audit_until(call) is None, call
        assert state() == before, call


def test_garbage_collector_is_left_as_it_was():
    net, before = Net(), gc.get_threshold()
    assert_clean(pg.audit(lambda: net.loss(net.hidden()), net))
    assert gc.isenabled()
    assert gc.get_threshold() == before
