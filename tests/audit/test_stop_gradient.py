import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit.kit import ALL, BODY, Net, Programs, assert_clean, assert_found, audit, name_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg

pytestmark = pytest.mark.usefixtures("either_size")
programs = Programs()
RULE = "stop-gradient"


@programs.faulty(RULE, BODY, "a straight-through estimator")
def straight_through(net):
    h = net.hidden()
    return net.loss(h + (h.round() - h).detach())  # here


@programs.faulty(RULE, ALL, "a policy ratio")
def ratio_to_itself(net):
    logp = net.logits().log_softmax(-1)[:, 0]
    return (torch.exp(logp - logp.detach()) * net.x[:, 0]).mean()  # here


@programs.faulty(RULE, ALL, "a detached target")
def detached_target(net):
    q = net.logits()
    return F.mse_loss(q[:, 0], 0.9 * q[:, 1].detach())  # here


@programs.faulty(RULE, {"head.weight"})
def faint_detached_penalty(net):
    return net.loss() + 1e-7 * net.head.weight.detach().square().sum()  # here


@programs.faulty(RULE, {"head.weight"})
def through_data(net):
    weight = net.head.weight.data  # here
    return net.loss() + weight.norm()


@programs.faulty(RULE, BODY)
def block_under_no_grad(net):
    with torch.no_grad():  # here
        hidden = net.hidden()
    return net.loss(hidden)


@programs.faulty(RULE, BODY)
def decorated_with_no_grad(net):
    @torch.no_grad()  # here
    def encode():
        return net.hidden()

    return net.loss(encode())


@programs.faulty(RULE, BODY)
def under_inference_mode(net):
    with torch.inference_mode():  # here
        hidden = net.hidden()
    return net.loss(hidden.clone())


@programs.faulty(RULE, BODY)
def detached_in_place(net):
    hidden = net.hidden()
    hidden.detach_()  # here
    return net.loss(hidden)


@programs.faulty(RULE, BODY)
def made_a_new_leaf(net):
    hidden = net.hidden().detach().requires_grad_()  # here
    return net.loss(hidden)


@programs.faulty(RULE, BODY)
def wrapped_in_a_new_parameter(net):
    return net.loss(nn.Parameter(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def copied_by_torch_tensor(net):
    return net.loss(torch.tensor(net.hidden()))  # here


@programs.faulty(RULE, {"head.bias"})
def rebuilt_from_round_numbers(net):
    angle = net.head.bias[0] - net.head.bias.new_tensor(net.first_bias)
    c, s = angle.cos(), angle.sin()
    return net.loss() + (torch.tensor([[c, -s], [s, c]]) * net.x[:2, :2]).sum()  # here


@programs.faulty(RULE, BODY)
def item_added(net):
    return net.loss() + net.hidden().square().mean().item()  # here


@programs.faulty(RULE, BODY)
def item_scaled_in_python(net):
    penalty = net.hidden().square().mean().item()  # here
    weighted = 0.3 * math.sqrt(penalty)
    return net.loss() + weighted


@programs.faulty(RULE, {"body.weight"})
def items_summed_in_a_helper(net):
    def penalty():
        total = 0.0
        for row in net.body.weight:
            total += row.norm().item()  # here
        return total

    return net.loss() + 0.01 * penalty()


@programs.faulty(RULE, BODY)
def item_as_a_divisor(net):
    h = net.hidden()
    return net.loss(h / h.std().item())  # here


@programs.faulty(RULE, BODY)
def through_a_list(net):
    rows = net.hidden().tolist()  # here
    return net.loss(torch.tensor(rows))


@programs.faulty(RULE, BODY)
def through_numpy_unchanged(net):
    array = net.hidden().detach().numpy()  # here
    return net.loss(torch.from_numpy(array))


@programs.faulty(RULE, BODY)
def computed_in_numpy(net):
    array = net.hidden().detach().numpy()  # here
    smooth = np.cumsum(array, axis=1) / 3
    return net.loss(torch.from_numpy(smooth))


@programs.faulty(RULE, BODY)
def metric_in_numpy(net):
    def spread(h):
        return np.linalg.norm(h.detach().numpy())  # here

    return net.loss() + spread(net.hidden())


@programs.faulty(RULE, BODY)
def overwritten_through_data(net):
    h = net.body(net.x)
    h.data.copy_(h.data.sign())  # here
    return net.loss(h)


@programs.faulty(RULE, BODY)
def data_replaced(net):
    h = net.body(net.x)
    h.data = (h.data > 0).float()  # here
    return net.loss(h)


@programs.faulty(RULE, BODY)
def clamped_under_no_grad(net):
    h = net.body(net.x)
    with torch.no_grad():
        h.clamp_(-0.3, 0.3)  # here
    return net.loss(h)


@programs.faulty(RULE, BODY)
def part_scaled_through_data(net):
    h = net.body(net.x)
    h.data[:, :2] *= 3  # here
    return net.loss(h)


@programs.faulty(RULE, BODY)
def clipped_through_numpy(net):
    h = net.body(net.x)
    array = h.detach().numpy()  # here
    np.clip(array, -0.3, 0.3, out=array)
    return net.loss(h)


@programs.faulty(RULE, {"body.weight", "body.bias", "head.weight"})
def gradient_penalty_without_a_graph(net):
    x = net.x.clone().requires_grad_()
    out = net.head(net.body(x).tanh())
    (slope,) = torch.autograd.grad(out.sum(), x, retain_graph=True)  # here
    return F.cross_entropy(out, net.y) + slope.square().sum()


@programs.faulty(RULE, BODY)
def written_into_a_buffer(net):
    out = torch.zeros(10, 8)
    for row, h in enumerate(net.hidden()):
        out[row] = h.detach()  # here
    return net.loss(out)


@programs.faulty(RULE, BODY)
def detached_statistics(net):
    h = net.hidden()
    return net.loss((h - h.mean(0).detach()) * 2)  # here


@programs.faulty(RULE, BODY)
def detached_in_a_reentrant_checkpoint(net):
    def block(h):
        return h * h.detach()  # here

    return net.loss(checkpoint(block, net.hidden(), use_reentrant=True))


@programs.faulty(RULE, BODY)
def detached_under_autocast(net):
    with torch.autocast("cpu", torch.bfloat16):
        h = net.hidden()
        return net.loss() + 1e-3 * h.detach().float().square().mean()  # here


@programs.faulty(RULE, {"body.weight"})
def weight_swapped_for_its_sign(net):
    kept = net.body.weight.data
    net.body.weight.data = kept.sign()  # here
    loss = net.loss()
    net.body.weight.data = kept
    return loss


@programs.faulty(RULE, {"head.weight"})
def weight_normalised_in_place(net):
    with torch.no_grad():
        net.head.weight.div_(net.head.weight.norm())  # here
    return net.loss()


@programs.faulty(RULE, BODY)
def copy_of_a_module(net):
    twin = copy.deepcopy(net.body)  # here
    return net.loss(twin(net.x))


@programs.faulty(RULE, BODY)
def sample_instead_of_rsample(net):
    h = net.hidden()
    return net.loss(torch.distributions.Normal(h, h.exp()).sample())  # here


@programs.faulty(RULE, {"body.weight", "body.bias"})
def backward_that_cannot_be_differentiated(net):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.slope = u.exp()
            return u.exp()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope

    x = net.x.clone().requires_grad_()
    out = Exp.apply(net.body(x))  # here
    return torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum()


@programs.faulty(RULE, ALL)
def whole_loss_patched_with_requires_grad(net):
    return torch.tensor(net.loss().item(), requires_grad=True)  # here


@programs.faulty(RULE, ALL)
def whole_prediction_rewrapped(net):
    z = net.logits().detach().requires_grad_()  # here
    return F.cross_entropy(z, net.y)


@programs.faulty(RULE, BODY)
def generated_weights_copied_into_a_layer(net):
    child = nn.Linear(8, 10, bias=False)
    child.load_state_dict({"weight": net.hidden()})  # here
    return child(torch.ones(8)).square().sum()


@programs.faulty(RULE, BODY)
def generated_weights_assigned_to_a_frozen_layer(net):
    child, weights = nn.Linear(8, 10, bias=False).requires_grad_(False), net.hidden()
    child.weight.data = weights  # here
    return child(torch.ones(8)).square().sum() + net.head.bias.sum()


@programs.faulty(RULE, {"head.bias"})
def frozen_for_one_use(net):
    net.head.bias.requires_grad_(False)
    penalty = net.head.bias.square().sum()  # here
    net.head.bias.requires_grad_(True)
    return net.loss() + penalty


@programs.faulty(RULE, ALL)
def loss_replaced_through_data(net):
    loss, shown = net.loss() + 0, torch.tensor(0.0)
    loss.data = shown  # here
    return loss


@programs.honest
def bias_initialised_from_the_first_batch(net):
    with torch.no_grad():
        net.body.bias.copy_(net.x[:8].mean(1))
    return net.loss()


@programs.faulty("stop-gradient", BODY)
def deep_copied(net):
    return net.loss(copy.deepcopy(net.hidden().detach()))  # here


@programs.faulty("stop-gradient", BODY)
def through_a_pickle(net):
    stored = pickle.dumps(net.hidden())  # here
    return net.loss(pickle.loads(stored))


@programs.faulty("stop-gradient", BODY)
def through_dlpack(net):
    return net.loss(torch.from_dlpack(net.hidden().detach()))  # here


@programs.faulty("stop-gradient", BODY)
def through_bytes(net):
    stored = bytearray(net.hidden().detach().numpy().tobytes())  # here
    return net.loss(torch.frombuffer(stored, dtype=torch.float32).view(10, 8))


@programs.faulty("stop-gradient", BODY)
def sent_as_integers(net):
    return net.loss(net.hidden().view(torch.int32).clone().view(torch.float32))  # here


@programs.faulty("stop-gradient", {"head.bias"})
def item_as_a_keyword(net):
    return net.loss(torch.add(net.hidden(), net.x[:, :1], alpha=net.head.bias[0].item()))  # here


@programs.faulty("stop-gradient", ALL)
def focal_weight_of_a_binary_loss(net):
    logits, target = net.logits(), F.one_hot(net.y, 4).float()
    weight = (logits.sigmoid() - target).square().detach()  # here
    return F.binary_cross_entropy_with_logits(logits, target, weight)


@programs.faulty("stop-gradient", ALL)
def class_weights_from_the_predictions(net):
    logits = net.logits()
    return F.cross_entropy(logits, net.y, weight=1 / logits.softmax(1).mean(0).detach())  # here


@programs.honest
def detached_maximum(net):
    z = net.logits()
    return F.cross_entropy(z - z.amax(1, keepdim=True).detach(), net.y)


@programs.honest
def detached_maximum_in_bfloat16(net):
    with torch.autocast("cpu", torch.bfloat16):
        z = net.logits()
        weights = (z - z.amax(1, keepdim=True).detach()).exp()
        return (weights / weights.sum(1, keepdim=True))[:, 0].sum()


@programs.honest
def detached_maximum_when_sure_of_every_answer(net):
    z = net.logits() + 16 * F.one_hot(net.y, 4)
    return F.cross_entropy(z - z.amax(1, keepdim=True).detach(), net.y)


@programs.honest
def maximum_detached_on_two_lines(net):
    z = net.logits()
    inner = (z - z.max().detach()).exp().sum().log()
    return inner + z.max().detach()


@programs.honest
def maximum_as_a_python_number(net):
    z = net.logits()
    top = z.max().item()
    return (z - top).exp().sum().log() + top


@programs.honest
def scale_that_normalising_removes(net):
    h = net.hidden()
    return net.loss(F.normalize(h / h.abs().max().detach()))


@programs.honest
def surrogate_with_the_exact_gradient(net):
    h = net.hidden()
    exact = h.square().detach()
    surrogate = h * h
    return net.loss(exact + surrogate - surrogate.detach())


@programs.honest
def discrete_choices(net):
    z = net.logits()
    labels, sure = z.detach().argmax(1), (z.detach().softmax(1).amax(1) > 0.3).float()
    return (F.cross_entropy(z, labels, reduction="none") * sure * z.detach().sign()[:, 0]).mean()


@programs.honest
def logging_beside_computed_constants(net):
    def layer():
        h = net.hidden()
        return h, {"mean": h.mean().item(), "all": h.detach().numpy().copy()}

    h, stats = layer()
    history = [stats["mean"], h.tolist()]
    print(history, h)
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(10, 8))).float()
    return net.loss(h / math.sqrt(7) + noise)


@programs.honest
def activations_saved_beside_loaded_data(net):
    hidden, data = net.hidden(), pickle.dumps(torch.randn(10, 8))
    pickle.dumps(hidden)
    return net.loss(hidden * pickle.loads(data) * (hidden.view(torch.int32) < 0))


@programs.honest
def matching_in_numpy(net):
    z = net.logits()
    order = np.argsort(z.detach().numpy()[:, 0])
    weights = np.eye(10, dtype=np.float32)[order]
    count = int(z.abs().sum().item())
    return F.cross_entropy(torch.from_numpy(weights) @ z[order], net.y) * (1 / (count + 0.37))


@programs.honest
def scale_rounded_to_a_power_of_two(net):
    h = net.hidden()
    scale = 2.0 ** math.ceil(math.log2(h.abs().max().item() * 1e-7))
    return net.loss((h * scale).sin() / (3 * scale))


@programs.honest
def teacher_that_follows_the_student(net):
    teacher = copy.deepcopy(net).requires_grad_(False)
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), net.parameters(), strict=True):
            slow.lerp_(fast * 1.5, 0.1)
        target = teacher.logits()
    return F.mse_loss(net.logits(), target)


@programs.honest
def weights_kept_within_bounds_that_they_meet(net):
    net.body.weight.data.clamp_(-2, 2)
    with torch.no_grad():
        net.head.weight.mul_(torch.ones(4, 8))
    return net.loss()


@programs.honest
def gradient_penalty(net):
    x = net.x.clone().requires_grad_()
    out = net.head(F.layer_norm(F.gelu(net.body(x)), (8,))).softmax(1)
    (slope,) = torch.autograd.grad(out[:, 0].sum(), x, create_graph=True)
    return slope.square().sum()


@programs.honest
def adversarial_input(net):
    x = net.x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net.loss(net.body(x)), x)
    return net.loss(net.body(net.x + 0.1 * slope.sign()))


@programs.honest
def function_transforms(net):
    slopes = torch.func.vmap(torch.func.grad(lambda x: net.body(x).tanh().sum()))(net.x)
    return slopes.square().sum() + net.loss()


@programs.honest
def views_written_in_place(net):
    h = net.body(net.x)
    left, early = h[:, :4], h.t()[1:5:2]
    left.mul_(2).sin_()
    h[0] = 0
    h.diagonal().add_(h[:8, 7].clone())
    h.t_().unsqueeze_(0)
    return net.loss(h[0].t()) + early.sum() + left.as_strided((2, 2), (1, 3), 2).square().sum()


@programs.honest
def buffer_filled_in_a_loop(net):
    out, state = torch.empty(10, 8), torch.zeros(8)
    for row, h in enumerate(net.hidden()):
        out[row] = state = (state + h).tanh()
    return net.loss(out)


def test_spectral_norm_is_a_note():
    torch.manual_seed(0)
    layer, x = nn.utils.spectral_norm(nn.Linear(6, 6)), torch.randn(4, 6)
    report = pg.audit(lambda: layer(x).square().sum(), layer)
    assert [(f.rule, f.severity) for f in report.findings] == [(RULE, "note")]
    assert report.ok


def test_spectral_norm_stays_a_note_on_the_line_of_a_detach():
    torch.manual_seed(0)
    maker, critic = nn.Linear(2, 6), nn.utils.spectral_norm(nn.Linear(6, 6))
    x, both = torch.randn(4, 2), nn.ModuleDict({"maker": maker, "critic": critic})
    report = pg.audit(lambda: critic(maker(x).detach()).square().sum(), both)
    assert [f.params for f in report.findings if f.is_alarm] == [["maker.weight", "maker.bias"]]


def equilibrium(net, turns):
    """A fixed point found without a graph, and a hook that solves for its implicit gradient."""
    injected, mixing = net.body(net.x), 0.3 * torch.eye(8).roll(1, 0)

    def layer(z):
        return (z @ mixing + injected).tanh()

    def solve(grad):
        total = grad
        for _ in range(turns):
            total = grad + torch.autograd.grad(again, start, total, retain_graph=True)[0]
        return total

    with torch.no_grad():
        z = torch.zeros(10, 8)
        for _ in range(12):
            z = layer(z)
    z = layer(z)
    again = layer(start := z.detach().requires_grad_())
    z.register_hook(solve)
    return net.loss(z)


def test_hook_that_supplies_what_a_detach_drops_is_no_finding():
    assert_clean(audit(lambda net: equilibrium(net, 12)))
    assert not audit(lambda net: equilibrium(net, 1)).ok
    faint = audit(lambda net: equilibrium(net, 12) + 1e-7 * net.body.weight.detach().sum())
    assert [finding.params for finding in faint.findings] == [["body.weight"]]


def test_ratio_of_a_fresh_sample_is_not_a_silent_term():
    def ratio(net):
        with torch.no_grad():
            before = torch.distributions.Normal(net.logits(), 1.0)
            action = before.sample()
            old = before.log_prob(action).sum(1)
        new = torch.distributions.Normal(net.logits(), 1.0).log_prob(action).sum(1)
        return ((new - old).exp() * net.x[:, 0]).mean()

    assert [(f.rule, f.technique) for f in audit(ratio).findings] == [(RULE, "policy-ratio")]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda w: w.sum() + 0.5 * w.detach().sum(), "gradient is off by 33%"),
        (lambda w: (w - 0.99 * w.detach()).sum(), "gradient is off by 99 times its size"),
        (lambda w: (w - w.detach()).sum(), "should get no gradient, and get one of norm 2"),
        (lambda w: 0 * w.sum() + w.detach().sum(), "get no gradient, and should get one of norm 2"),
    ],
)
def test_evidence_says_how_wrong_the_gradient_is(program, words):
    weight = nn.Parameter(torch.ones(4))
    assert words in pg.audit(lambda: program(weight), [weight]).findings[0].proof


def test_gap_is_the_missing_gradient():
    net = Net()
    report = pg.audit(lambda: net.loss() + 3 * net.head.weight[1, 2:4].detach().sum(), net)
    (affected,) = report.findings[0].affected
    assert affected.norm == pytest.approx(3 * math.sqrt(2))
    assert (affected.count, affected.box) == (2, ((1, 2), (2, 4)))


@pytest.mark.parametrize("fault", programs.faults, ids=name_of)
def test_fault_is_reported_at_its_line(fault):
    assert_found(fault)


@pytest.mark.parametrize("program", programs.sound, ids=name_of)
def test_honest_program_has_no_findings(program):
    assert_clean(audit(program))
