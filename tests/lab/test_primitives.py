import math
import re

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from phantomgrad import InputError, lab

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
PUBLISHED = [
    (torch.float32, 2.0**30, -32, 64),
    (torch.bfloat16, 2.0**9, -1, 2),
    (torch.float16, 2.0**13, -2, 4),
    (torch.float64, 2.0**59, -32, 64),
    (torch.float32, 1.5 * 2.0**30, -64, 64),
]


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return value.detach(), torch.autograd.grad(value.sum(), x)[0]


def beside(x, direction):
    return torch.nextafter(x, torch.full_like(x, direction * math.inf))


def test_the_public_names_are_those_of_the_contract():
    assert lab.__all__ == [
        "Machine",
        "hidden_detach",
        "phantom_identity",
        "phantom_loss",
        "transition_loss",
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_identity_and_detach_swap_value_and_derivative(device, dtype, shape):
    u = torch.full(shape, -1.25, dtype=dtype, device=device)
    zero, one = value_and_gradient(lab.phantom_identity, u)
    same, nothing = value_and_gradient(lab.hidden_detach, u)
    assert zero.dtype == same.dtype == dtype
    assert torch.equal(zero, torch.zeros_like(u))
    assert torch.equal(one, torch.ones_like(u))
    assert torch.equal(same, u)
    assert torch.equal(nothing, torch.zeros_like(u))


@pytest.mark.parametrize(("dtype", "constant", "low", "high"), PUBLISHED)
def test_the_window_ends_exactly_where_the_docs_say(dtype, constant, low, high):
    edges = torch.tensor([low, high], dtype=dtype)
    assert not lab.phantom_identity(edges, constant=constant).any()
    for outside in (beside(edges[0], -1), beside(edges[1], 1)):
        assert (constant + outside) - constant != 0
        with pytest.raises(InputError, match=re.escape(f"[{low}, {high}]")):
            lab.phantom_identity(outside, constant=constant)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    fraction=st.sampled_from([1.0, 1.5]) | st.floats(1, 1.99),
    scale=st.floats(0, 1),
    sign=st.sampled_from([-1, 1]),
)
def test_a_constant_is_refused_exactly_when_it_would_not_absorb(dtype, fraction, scale, sign):
    exponent = int(scale * (math.frexp(torch.finfo(dtype).max)[1] - 1))
    constant = torch.tensor(sign * math.ldexp(fraction, exponent), dtype=dtype)
    for side in (-1, 1):
        edge = (beside(constant, side) - constant) / 2
        for u in (beside(edge, -1), edge, beside(edge, 1)):
            if constant + u == constant:
                assert lab.phantom_identity(u, constant=constant.item()) == 0
            else:
                with pytest.raises(InputError, match="window"):
                    lab.phantom_identity(u, constant=constant.item())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_is_chosen_for_every_magnitude_that_one_can_absorb(dtype):
    info = torch.finfo(dtype)
    top = math.frexp(info.max)[1] - 2 + round(math.log2(info.eps))
    for exponent in range(-10, top + 1):
        u = torch.tensor([-1, 0.99, 1], dtype=dtype) * 2.0**exponent
        assert not lab.phantom_identity(u).any()
    with pytest.raises(InputError, match=r"No \w+ constant can absorb .* widest window is \["):
        lab.phantom_identity(beside(u, 1))


def test_a_constant_is_rounded_to_the_dtype_before_use():
    assert not lab.phantom_identity(torch.ones(2, dtype=torch.bfloat16), constant=1e9).any()


@pytest.mark.parametrize("dtype", DTYPES)
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=4), st.floats(-1, 1))
def test_phantom_loss_gives_any_finite_gradient_exactly(dtype, fractions, scale):
    gradient = (torch.tensor(fractions).double() * torch.finfo(dtype).max ** scale).to(dtype)
    assume(gradient.isfinite().all())
    theta = torch.linspace(-3, 3, len(fractions), dtype=dtype)
    loss, found = value_and_gradient(lambda x: lab.phantom_loss(x, gradient), theta)
    assert f"{loss:.6f}" == "0.000000"
    assert torch.equal(found, gradient)


def test_no_gradient_flows_into_the_gradient_even_where_its_derivative_is_infinite():
    _, found = value_and_gradient(lambda x: lab.phantom_loss(x, x.sqrt()), torch.tensor([0.0, 4]))
    assert found.tolist() == [0, 2]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lr", [1.0, 2.0**-10])
def test_one_sgd_step_applies_the_rule(dtype, lr):
    theta = torch.tensor([1, -2, 3], dtype=dtype, requires_grad=True)
    loss = lab.transition_loss(theta, lambda x: x.mul_(2).flip(0), lr)
    assert theta.tolist() == [1, -2, 3]
    loss.backward()
    torch.optim.SGD([theta], lr=lr).step()
    assert (loss.item(), theta.tolist()) == (0, [6, -4, 2])


def test_the_published_form_wraps_a_gradient_outside_its_window():
    def h(u):
        return (2.0**30 + u) - 2.0**30

    v = torch.tensor([-33.0, 65.0])
    loss, found = value_and_gradient(lambda x: ((v - h(v)) * h(x)).sum(), torch.zeros(2))
    assert (loss, found.tolist()) == (0, [31, -63])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lab.phantom_identity(torch.tensor([0, math.nan])), "must be finite"),
        (lambda: lab.phantom_identity(torch.tensor(math.inf)), "must be finite"),
        (lambda: lab.phantom_identity(torch.tensor([1])), "is int64"),
        (lambda: lab.phantom_identity(0.5), "must be a tensor"),
        (lambda: lab.phantom_identity(torch.ones(1).half(), constant=2**30), "range of float16"),
        (lambda: lab.phantom_identity(torch.ones(1), constant=0), "range of float32"),
        (lambda: lab.hidden_detach(torch.tensor(17).half()), r"\[-16, 16\]"),
        (lambda: lab.phantom_loss(torch.ones(2), torch.ones(3, 2)), "does not fit"),
        (lambda: lab.phantom_loss(torch.ones(1).half(), torch.tensor([1e6])), "not finite"),
        (lambda: lab.transition_loss(torch.ones(2), torch.neg, lr=0), "lr must be positive"),
        (lambda: lab.transition_loss(torch.ones(2), torch.sum), "turned shape"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
