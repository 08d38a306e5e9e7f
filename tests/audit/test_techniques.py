"""Deliberate methods are named from their shape, and what only resembles one is not."""

import pytest
import torch
import torch.nn.functional as F
from audit.kit import Net
from torch.distributions import Categorical, Normal, kl_divergence

import phantomgrad as pg
from phantomgrad._techniques import DESCRIPTIONS

pytestmark = pytest.mark.usefixtures("either_size")
CODES = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
RETURNS = torch.linspace(-1, 1, 10)


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(u)
            return forward(u)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Custom.apply


def through(layer):
    return lambda net: net.loss(layer(net.hidden()))


def passed(quantise):
    return lambda h: h + (quantise(h) - h).detach()


def spike(u):
    return (u > 0).float()


def ternary(u):
    scale = u.abs().mean()
    return (u / scale).round().clamp(-1, 1) * scale


def soft_spike(u):
    soft = torch.sigmoid(4 * u)
    return spike(u) + soft - soft.detach()


def many_spikes(net):
    """So many that some cross the threshold in every secant."""
    fire = custom(spike, lambda u, g: g / (1 + 4 * u.abs()) ** 2)
    currents = net.hidden()[..., None] - torch.linspace(-1, 1, 2000)
    return net.loss(fire(currents).mean(2))


def scaled_rounding(h):
    scale = h.abs().amax(1, keepdim=True).detach() / 7
    return passed(torch.round)(h / scale) * scale


def overwritten(h):
    h = h.clone()
    h.data = h.data.sign()
    return h


def chosen(net):
    return net.logits().log_softmax(1).gather(1, net.y[:, None])[:, 0]


def policy_ratio(net):
    logp = chosen(net)
    return -((logp - logp.detach()).exp() * RETURNS).mean()


def probability_ratio(net):
    p = chosen(net).exp()
    return -(p / p.detach() * RETURNS).mean()


def baseline(net):
    advantage = RETURNS - net.hidden()[:, 0]
    return (advantage.square() - advantage.detach() * chosen(net)).mean()


def baseline_as_number(net):
    advantage = 0.7 - net.hidden()[0, 0].item()
    return -advantage * chosen(net)[0]


def bootstrapped(net):
    with torch.no_grad():
        target = RETURNS + 0.9 * net.logits().flip(0).amax(1)
    return (net.logits()[:, 0] - target).square().mean()


def siamese(net):
    return -F.cosine_similarity(net.hidden(), net.hidden().flip(0).detach()).mean()


def distilled(net):
    teacher = net.logits().flip(0).softmax(1).detach()
    return F.kl_div(net.logits().log_softmax(1), teacher, reduction="batchmean")


def self_normalised(net):
    loss = net.loss()
    return loss / loss.detach()


def focal(net):
    logp = chosen(net)
    return -((1 - logp.exp()).square().detach() * logp).mean()


def reversed_by_hook(net):
    h = net.hidden()
    h.register_hook(lambda grad: -0.5 * grad)
    return net.loss(h)


def per_row_int8(h):
    """Half of the elements are 0, and the largest of each row has a steep true slope."""
    h = h.relu()
    scale = 127 / h.abs().amax(1, keepdim=True).clamp(min=1e-5)
    return h + ((h * scale).round() / scale - h).detach()


class Clip(torch.autograd.Function):
    """Quantises up to a learnt bound, as PACT does."""

    @staticmethod
    def forward(ctx, u, bound):
        ctx.save_for_backward(u, bound)
        return (u.clamp(0, bound.item()) * 15 / bound).round() * bound / 15

    @staticmethod
    def backward(ctx, grad):
        u, bound = ctx.saved_tensors
        return grad * ((u >= 0) & (u <= bound)), (grad * (u > bound)).sum()


def observed(h):
    scale, zero = h.detach().abs().amax() / 7, torch.tensor(0, dtype=torch.int32)
    return torch.fake_quantize_per_tensor_affine(h, scale, zero, -8, 7)


def learnt_bound(net):
    bound = 0.3 + net.head.bias[0].abs()
    return net.loss(Clip.apply(net.body(Clip.apply(net.x, bound)), bound))


def ratio_that_also_weighs_a_penalty(net):
    logp = chosen(net)
    change = logp - logp.detach()
    return (logp.square() * change.exp() - change.exp() * RETURNS).mean()


def importance_weighted(net):
    logp = chosen(net)
    return -((logp + 1.4).exp().clamp(max=1.2).detach() * RETURNS * logp).mean()


def gaussian_policy(net):
    policy = Normal(net.logits(), 0.5)
    action = policy.sample()
    reward = -action.square().sum(1)
    return -(policy.log_prob(action).sum(1) * (reward - reward.mean())).mean()


def balanced_divergence(make):
    def program(net):
        posterior, prior = net.logits(), net.body(net.x.flip(0))[:, :4]
        return kl_divergence(make(posterior), make(prior.detach())).mean()

    return program


def contrastive(net):
    keys = net.body(net.x.flip(1)).detach()
    return F.cross_entropy(net.hidden() @ keys.T / 0.2, torch.arange(10))


def self_conditioned(net):
    with torch.no_grad():
        guess = net.hidden()[:, :3]
    return net.loss(net.body(torch.cat([net.x[:, :3], guess], 1)))


def truncated(net):
    state = net.hidden().detach()[:, :6]
    gate = net.body(state).sigmoid()[:, :6]
    return net.loss(net.body(gate * state))


def first_order(net):
    (slope,) = torch.autograd.grad(net.loss(), net.body.weight)
    return net.loss(F.linear(net.x.flip(0), net.body.weight - 0.5 * slope, net.body.bias))


TECHNIQUES = {
    "straight-through": [
        through(passed(torch.round)),
        through(passed(ternary)),
        through(passed(lambda h: h.clamp(-0.5, 0.5))),
        through(passed(lambda h: CODES[torch.cdist(h, CODES).argmin(1)])),
        through(lambda h: h.sign().detach() + (h - h.detach())),
        through(lambda h: F.gumbel_softmax(h, hard=True)),
        through(lambda h: torch.fake_quantize_per_tensor_affine(h, 0.1, 0, -8, 7)),
        through(custom(torch.sign, lambda u, g: g * (u.abs() < 0.8))),
        through(custom(ternary, lambda u, g: g)),
        through(scaled_rounding),
        through(overwritten),
        through(per_row_int8),
        through(passed(lambda h: h.to(torch.float8_e4m3fn).float())),
        learnt_bound,
        through(observed),
    ],
    "surrogate-gradient": [
        through(custom(spike, lambda u, g: g / (1 + 4 * u.abs()) ** 2)),
        through(soft_spike),
        many_spikes,
    ],
    "policy-ratio": [policy_ratio, probability_ratio, ratio_that_also_weighs_a_penalty],
    "baseline": [baseline, baseline_as_number, importance_weighted],
    "score-function": [gaussian_policy],
    "detached-target": [
        bootstrapped,
        siamese,
        distilled,
        contrastive,
        balanced_divergence(lambda scores: Categorical(logits=scores)),
        balanced_divergence(lambda scores: Normal(scores[:, :2], scores[:, 2:].exp())),
    ],
    "detached-input": [self_conditioned, truncated, first_order],
    "detached-normaliser": [
        through(lambda h: h / h.norm(dim=1, keepdim=True).detach()),
        through(lambda h: h - h.mean(0).detach()),
        self_normalised,
        focal,
    ],
    "gradient-reversal": [
        through(custom(torch.clone, lambda u, g: -g)),
        through(custom(torch.clone, lambda u, g: g.neg() * 0.0)),
        through(lambda h: (1.5 * h).detach() - 0.5 * h),
        reversed_by_hook,
    ],
    "gradient-scaling": [
        through(custom(torch.clone, lambda u, g: 0.1 * g)),
        through(lambda h: 0.5 * h + 0.5 * h.detach()),
    ],
}


def audit(program, **options):
    net = Net()
    return pg.audit(lambda: program(net), net, **options)


@pytest.mark.parametrize(
    ("name", "program"), [(name, p) for name, programs in TECHNIQUES.items() for p in programs]
)
def test_technique_is_named_with_safe_advice_and_one_word_allows_it(name, program):
    report = audit(program)
    assert {(f.technique, f.help) for f in report.findings} == {(name, DESCRIPTIONS[name].advice)}
    assert not report.ok
    assert audit(program, allow=[name], strict=True).ok


def vanish(u):
    return u - u.detach()


def after_rounding(layer):
    """With a frozen head, the true gradient of every weight is 0 whatever `layer` does."""
    return lambda net: layer(passed(torch.round)(3 * net.hidden())).sin().mul(RETURNS[:8]).sum()


LOOKALIKES = [
    lambda net: net.loss() + vanish(net.body.weight).sum(),
    lambda net: net.loss() + 1e-7 * vanish(net.body.weight).sum(),
    lambda net: net.loss() + (spike(net.body.weight) * vanish(net.body.weight)).sum(),
    lambda net: net.loss() + vanish(net.body.weight).exp().mean(),
    lambda net: net.loss() + net.body.weight.square().sum().detach(),
    lambda net: net.loss() + (chosen(net).exp() * chosen(net).detach()).sum(),
    through(lambda h: h + vanish(h)),
    through(lambda h: h + vanish(h + h.sin())),
    through(lambda h: h * h.detach()),
    through(torch.detach),
    through(custom(torch.clone, lambda u, g: torch.zeros_like(g))),
    through(custom(torch.clone, lambda u, g: 2 * g)),
    lambda net: net.loss(net.hidden() + net.body(net.x.flip(0)) - net.body(net.x.flip(0)).detach()),
    lambda net: net.loss(Normal(net.hidden(), 0.1).sample()) + net.hidden().square().mean(),
    lambda net: net.loss() + (net.hidden() - net.body(net.x.flip(0)).detach()).mean(),
    through(lambda h: h.round().detach() - vanish(h)),
    through(lambda h: passed(torch.round)(h) + 5 * vanish(h)),
    through(passed(lambda h: h.mul(3).sin())),
    through(custom(torch.square, lambda u, g: g)),
    through(custom(torch.relu, lambda u, g: g)),
    through(custom(torch.sigmoid, lambda u, g: g)),
    through(custom(torch.square, lambda u, g: -2 * u * g)),
    through(custom(torch.round, lambda u, g: -g)),
    through(custom(spike, lambda u, g: 1 / (1 + u.square()))),
    through(lambda h: custom(torch.sin, lambda u, g: g)(custom(torch.round, lambda u, g: g)(h))),
    after_rounding(custom(torch.square, lambda u, g: -2 * u * g)),
    after_rounding(lambda q: q + 5 * vanish(q.flip(1))),
]


@pytest.mark.parametrize("program", LOOKALIKES)
def test_fault_that_resembles_a_technique_or_lies_beside_one_still_fails(program):
    report = audit(program, allow=[*DESCRIPTIONS])
    assert not report.ok, report


def test_quantiser_that_detaches_on_two_lines_is_one_finding():
    (finding,) = audit(through(scaled_rounding)).findings
    assert set(finding.params) == {"body.weight", "body.bias"}


def test_rounding_phantom_beside_an_allowed_estimator_still_fails():
    report = audit(
        through(lambda h: passed(torch.round)(h) + ((2.0**30 + h) - 2.0**30)), allow=[*DESCRIPTIONS]
    )
    assert [f.rule for f in report.findings if f.is_alarm] == ["rounding"]
