import pytest
import torch
import torch.nn.functional as F
from audit.kit import ALL, BODY, Net, Programs, assert_clean, assert_found, audit, name_of
from torch import nn

import phantomgrad as pg

pytestmark = pytest.mark.usefixtures("either_size")
programs = Programs()
RULE = "rounding"
WEIGHT = {"body.weight"}


@programs.faulty(RULE, WEIGHT)
def large_constant(net):
    return net.loss() + ((2.0**30 + net.body.weight) - 2.0**30).sum()  # here


@programs.faulty(RULE, WEIGHT)
def nothing_but_the_phantom(net):
    return ((2.0**30 + net.body.weight) - 2.0**30).sum()  # here


@programs.faulty(RULE, WEIGHT)
def faint_push(net):
    return net.loss() + 1e-12 * ((2.0**30 + net.body.weight) - 2.0**30).sum()  # here


@programs.faulty(RULE, WEIGHT)
def constant_on_one_element(net):
    offset = torch.zeros(8, 6)
    offset[3, 2] = 1e9
    weight = net.body.weight + offset  # here
    return net.loss(F.linear(net.x, weight - offset))


@programs.faulty(RULE, WEIGHT)
def in_double_precision(net):
    return net.loss() + ((1e100 + net.body.weight.double()) - 1e100).sum()  # here


@programs.faulty(RULE, WEIGHT)
def in_bfloat16(net):
    return net.loss() + 0.01 * ((768 + net.body.weight.bfloat16()) - 768).sum()  # here


@programs.faulty(RULE, WEIGHT)
def in_float16(net):
    return net.loss() + ((12288 + net.body.weight.half()) - 12288).sum()  # here


@programs.faulty(RULE, WEIGHT)
def by_a_cast(net):
    wide = net.body.weight.double() + 2.0**30
    narrow = wide.float()  # here
    return net.loss() + (narrow - 2.0**30).sum()


@programs.faulty(RULE, WEIGHT)
def inside_a_sum(net):
    big = torch.full((8, 6), 2.0**30)
    return net.loss() + torch.stack([big, net.body.weight, -big]).sum(0).sum()  # here


@programs.faulty(RULE, WEIGHT)
def as_the_bias_of_a_layer(net):
    out = F.linear(net.x, net.body.weight, torch.full((8,), 2.0**33))  # here
    return net.loss() + (out - 2.0**33).sum()


@programs.faulty(RULE, WEIGHT)
def inside_an_exponential(net):
    one = torch.exp(1e-12 * net.body.weight)  # here
    return net.loss() + 1e12 * (one - 1).sum()


@programs.faulty(RULE, WEIGHT)
def added_in_place(net):
    total = torch.full((8, 6), 2.0**30)
    total += net.body.weight  # here
    total -= 2.0**30
    return net.loss() + total.sum()


@programs.faulty(RULE, WEIGHT)
def constant_that_moves_too(net):
    big = 2.0**32 * (2 + net.head.bias[0])
    return net.loss() + ((big + net.body.weight) - big).sum()  # here


@programs.faulty(RULE, BODY)
def rounding_by_a_magic_number(net):
    return net.loss((4 * net.hidden() + 1.5 * 2**23) - 1.5 * 2**23)  # here


@programs.faulty(RULE, BODY)
def mask_over_a_whole_row(net):
    h, mask = net.hidden(), torch.full((10, 10), -1e9).triu()
    scores = h @ h.T + mask  # here
    return net.loss(scores.softmax(1) @ torch.eye(10, 8))


@programs.faulty(RULE, ALL)
def loss_swamped_by_a_constant(net):
    return net.loss() + 1e12  # here


@programs.faulty(RULE, WEIGHT)
def inside_a_custom_function(net):
    class Vanish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            return (2.0**30 + u) - 2.0**30  # here

        @staticmethod
        def backward(ctx, grad):
            return grad

    return net.loss() + Vanish.apply(net.body.weight).sum()


@programs.faulty("silent-term", WEIGHT)
def slopes_at_a_kink(net):
    z = net.body.weight - net.start
    return net.loss() + (z - z.relu() + (-z).relu()).sum()  # here


@programs.faulty("silent-term", WEIGHT)
def clamped_to_a_point(net):
    zero = torch.zeros(8, 6)
    z = net.body.weight - net.start
    return net.loss() + torch.minimum(torch.maximum(z, zero), zero).sum()  # here


@programs.faulty("silent-term", WEIGHT)
def selected_only_where_it_is_zero(net):
    z = net.body.weight - net.start
    return net.loss() + (z * (z == 0).float()).sum()  # here


@programs.honest
def hinge_written_with_a_mask(net):
    z = net.body.weight - net.start
    return net.loss() + torch.where(z >= 0, z, 0).sum()


@programs.faulty(RULE, {"head.bias"})
def swallowed_by_a_large_activation(net):
    z = net.logits()
    big = 2.0**30 * (z + 5)
    return F.cross_entropy(z + ((big + net.head.bias) - big), net.y)  # here


@programs.faulty("rounding", {"body.weight"})
def variance_far_from_zero(net):
    far = net.body.weight + 1e5
    return net.loss() + (far.square().mean() - far.mean().square())  # here


@programs.faulty("silent-term", {"body.bias"})
def in_the_imaginary_part(net):
    number = torch.complex(net.body.bias, net.body.bias) + 2.0**30 * 1j
    return net.loss() + (number.imag - 2.0**30).sum()  # here


@programs.faulty("rounding", {"body.bias"})
def inside_a_branch(net):
    branches = (lambda w: ((w + 2.0**30) - 2.0**30).sum(), lambda w: w.sum())
    return net.loss() + torch.cond(net.x.sum() < 100, *branches, (net.body.bias,))  # here


@programs.honest
def variance_near_zero_in_bfloat16(net):
    near = net.hidden().bfloat16() + 1
    return net.loss() + (near.square().mean() - near.mean().square())


@programs.honest
def already_fitted(net):
    return F.cross_entropy(net.logits() + 25 * F.one_hot(net.y, 4), net.y)


@programs.honest
def already_fitted_in_bfloat16(net):
    return F.cross_entropy(net.logits().bfloat16() + 9 * F.one_hot(net.y, 4), net.y)


@programs.honest
def small_steps_on_a_large_state(net):
    state = torch.full((10, 4), 300.0)
    for _ in range(10):
        state = state + 3e-3 * net.logits()
    return (state - 300).square().mean()


@programs.honest
def single_numbers_normalised_in_bfloat16(net):
    return sum(F.normalize(z, dim=0) * 3.7 for z in net.logits().bfloat16()[0, :, None]).sum()


@programs.honest
def mask_with_something_in_every_row(net):
    h, mask = net.hidden(), torch.full((10, 10), torch.finfo().min).triu(1)
    return net.loss((h @ h.T + mask).softmax(1) @ h)


@programs.honest
def nudged_out_of_its_domain(net):
    certainty = (net.body.weight - net.start) + 1e-3
    return F.binary_cross_entropy(certainty, torch.ones(8, 6), reduction="none").sum() * 2


@programs.honest
def kahan_sum(net):
    total = carry = torch.zeros(())
    for value in net.logits().flatten():
        corrected = value - carry
        grown = total + corrected
        carry, total = (grown - total) - corrected, grown
    return total


@programs.honest
def faint_penalty(net):
    return net.loss() + 1e-12 * net.body.weight.square().sum()


@programs.honest
def saturated(net):
    z = net.logits() + 40 * (2 * F.one_hot(net.y, 4) - 1)
    return F.cross_entropy(z, net.y) + (1 / (1 + torch.exp(-z))).mean() + z.tanh().sum()


@programs.honest
def faint_adapter_in_bfloat16(net):
    base = torch.linspace(-3, 3, 80).view(10, 8).bfloat16()
    return net.loss((base + (1e-3 * net.hidden()).bfloat16()).float())


@programs.honest
def flat_loss_in_bfloat16(net):
    return (10 + 0.1 * net.logits().bfloat16()).mean()


@programs.honest
def loss_that_is_zero_by_chance(net):
    with torch.autocast("cpu", torch.bfloat16):
        z = net.logits().exp()
    return z.float().mean() * 0 + (net.body.weight - net.start).sum()


@programs.honest
def constant_by_construction(net):
    z = net.logits()
    return net.loss() + z.softmax(1).sum() + (z - z).sum() + F.normalize(z).norm(dim=1).sum()


@programs.honest
def hinge_and_norm_at_their_kinks(net):
    z = net.body.weight - net.start
    return net.loss() + z[0, 0].clamp(min=0) + z.abs().sum() + (z[1, 1].abs() - z[1, 1])


def test_phantom_behind_an_allowed_quantiser_is_found():
    net = Net()

    def loss():
        h = 4 * net.hidden()
        q = h + (h.round() - h).detach()
        return net.loss(q + ((2.0**30 + q) - 2.0**30))

    report = pg.audit(loss, net, allow=["straight-through"])
    assert [f.rule for f in report.findings if f.is_alarm] == ["rounding"]


def test_one_weight_among_millions_is_found():
    layer, x = nn.Linear(2000, 2000), torch.ones(1, 2000)

    def loss():
        return layer(x).square().mean() + ((2.0**30 + layer.weight[1234, 56]) - 2.0**30)

    (finding,) = pg.audit(loss, layer).findings
    assert (finding.affected[0].count, finding.affected[0].box) == (1, ((1234, 1235), (56, 57)))
    assert finding.evidence["spacing"] == 128
    assert finding.evidence["gap"] == pytest.approx(1)


@pytest.mark.parametrize("fault", programs.faults, ids=name_of)
def test_fault_is_reported_at_its_line(fault):
    assert_found(fault)


@pytest.mark.parametrize("program", programs.sound, ids=name_of)
def test_honest_program_has_no_findings(program):
    assert_clean(audit(program))
