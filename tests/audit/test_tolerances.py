"""A program on either side of each tolerance."""

import pytest
import torch
import torch.nn.functional as F
from audit.kit import Net, function
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg
from phantomgrad._record import budget
from phantomgrad._tape import tolerances


def verdict(program):
    net = Net()
    report = pg.audit(lambda: program(net), net)
    return [finding.rule for finding in report.findings] + ["unchecked"] * len(report.unchecked)


def sine(error, forward=torch.sin):
    return function(forward, lambda u, grad: grad * u.cos() * (1 + error))


SIDES = pytest.mark.parametrize(("factor", "is_found"), [(0.5, False), (2, True)])


@SIDES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_gradient(dtype, factor, is_found):
    wrong = sine(factor * tolerances.gradient(torch.finfo(dtype).eps))
    found = verdict(lambda net: 64 * net.loss(wrong(net.hidden().to(dtype)).float()))
    assert found == ["wrong-backward"] * is_found


@pytest.mark.parametrize(("factor", "is_found"), [(0.25, False), (4, True)])
def test_secant(factor, is_found):
    error = factor * tolerances.secant(torch.finfo().eps)
    wrong = sine(error, lambda u: torch.from_numpy(u.detach().sin().numpy().copy()))
    assert verdict(lambda net: net.loss(wrong(net.hidden()))) == ["wrong-backward"] * is_found


@pytest.mark.parametrize(("factor", "is_found"), [(0.1, False), (30, True)])
def test_cancellation(factor, is_found):
    def program(net):
        z = net.logits()
        top = z.max(1, keepdim=True)[0].detach()
        left = factor * tolerances.cancellation(torch.finfo().eps)
        return ((z - top).exp().sum(1, keepdim=True).log() + (1 + left) * top).sum()

    assert verdict(program) == ["stop-gradient"] * is_found


@SIDES
def test_amplified(factor, is_found):
    def program(net):
        """One weight of 48 is absorbed, which is too few to count unless it is amplified."""
        offset = torch.zeros(8, 6)
        offset[3, 2] = 2.0**30
        weight = factor * tolerances.AMPLIFIED / 2.0**30
        return (weight * ((net.body.weight + offset) - offset)).sum() + 1 + 0 * net.loss()

    assert verdict(program) == ["rounding"] * is_found


@pytest.mark.parametrize(("share", "is_found"), [(0.3, False), (0.7, True)])
def test_mostly_lost(share, is_found):
    offset = 2.0**30 * (torch.arange(48) < 48 * share).view(8, 6)
    found = verdict(lambda net: net.loss() + 1e-12 * ((net.body.weight + offset) - offset).sum())
    assert found == ["rounding"] * is_found


@pytest.mark.parametrize(("factor", "is_found"), [(0.25, False), (4, True)])
def test_saturated(factor, is_found):
    def program(net):
        size = factor * tolerances.SATURATED / (net.start.square().mean().sqrt() / 4)
        return net.loss() + 1e-12 * ((2.0**30 + size * net.body.weight) - 2.0**30).sum()

    # A whole term that never moves is still reported, as that.
    assert verdict(program) == ["rounding" if is_found else "silent-term"]


@pytest.mark.parametrize(("mean", "is_found"), [(10.0, False), (1e5, True)])
def test_blurs_the_loss(mean, is_found):
    def program(net):
        far = net.body.weight + mean
        return net.loss() + (far.square().mean() - far.mean().square())

    assert verdict(program) == ["rounding"] * is_found


@pytest.mark.parametrize(("smallest", "is_found"), [(8, False), (0.7, True)])
def test_underflowed(smallest, is_found):
    """A gradient of a few times the smallest float16 number is rounded by less than a tenth."""
    found = verdict(lambda net: (smallest * 2.0**-24 * net.hidden().half().float()).sum())
    assert found == ["precision"] * is_found


@pytest.fixture
def noisy_backward():
    """Make `cos`, which only the backward of `sin` calls here, as unrepeatable as atomics are."""
    generator, library = torch.Generator().manual_seed(0), torch.library.Library("aten", "IMPL")

    def install(size):
        def cos(x):
            return (x + torch.pi / 2).sin() * (1 + size * torch.randn(x.shape, generator=generator))

        library.impl("cos", cos, "CPU")

    yield install
    library._destroy()


def late_factor(net, change):
    factors = [1.0]
    hidden = checkpoint(
        lambda u: (u.sin() * factors[-1]).square(), net.hidden(), use_reentrant=False
    )
    factors.append(1 + change)
    return net.loss(hidden)


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("noise", "change", "expected"),
    [
        (0.005, 0.0, []),
        (0.005, 0.5, ["recompute"]),
        (0.0, 0.005, ["recompute"]),
        (1.0, 0.0, ["unchecked"]),
    ],
)
def test_noise_margin_and_too_noisy(noisy_backward, noise, change, expected):
    noisy_backward(noise)
    assert verdict(lambda net: late_factor(net, change)) == expected


def test_harmless_overwrite_is_not_blamed_for_a_gap_elsewhere():
    def program(net):
        h = net.body(net.x)
        sines = (h + 1).sin()
        h.data.zero_()
        # No table of hooks shows this one, as none shows a hook written in C++.
        sines._backward_hooks = {0: torch.neg}
        sines.grad_fn._register_hook_dict(sines)
        return net.loss(sines.tanh().tanh())

    assert verdict(program) == ["unchecked"]


@pytest.mark.parametrize(("factor", "is_audited"), [(0.01, True), (16, False)])
def test_replay_drift(monkeypatch, factor, is_audited):
    monkeypatch.setattr(budget, "SMALL", 0)
    net = Net()

    def loss():
        hidden = net.hidden() + 0
        with torch._C._DisableTorchDispatch():
            hidden.data.mul_(1 + factor * tolerances.REPLAY_DRIFT)
        return net.loss(hidden)

    assert pg.audit(loss, net).is_empty != is_audited


def test_fitted_loss_and_negligible_gradient():
    """A loss of 1e-9 makes nothing large, and a bias before a softmax has only rounding error."""

    def program(net):
        h = net.hidden().bfloat16()
        scores = checkpoint(
            lambda u: (u @ u.T + net.head.bias[0]).softmax(1), h, use_reentrant=False
        )
        return F.cross_entropy(net.head((scores @ h).float()) + 25 * F.one_hot(net.y, 4), net.y)

    assert verdict(program) == []
