import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit.kit import ALL, BODY, Programs, assert_clean, assert_found, audit, function, name_of

import phantomgrad as pg

pytestmark = pytest.mark.usefixtures("either_size")
programs = Programs()
RULE = "wrong-backward"


def in_numpy(work):
    return lambda u: torch.from_numpy(work(u.detach().numpy()))


def library_operator(name, slope):
    @torch.library.custom_op(f"phantomgrad_tests::{name}", mutates_args=())
    def operator(u: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.sin(u.detach().numpy()))

    operator.register_autograd(
        lambda ctx, grad: grad * slope(ctx.u),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "u", inputs[0]),
    )
    return operator


@torch.library.custom_op("phantomgrad_tests::bare", mutates_args=())
def bare_sine(u: torch.Tensor) -> torch.Tensor:
    return u.sin()


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(u):
        return torch.from_numpy(np.tanh(u.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square()) / 2


halved = Halved.apply
bound_tanh = function(in_numpy(np.tanh), lambda u, g: g / u.cosh().square())
bound_reversal = function(lambda u: u, lambda u, g: -g)
right_sine, wrong_sine = library_operator("right", torch.cos), library_operator("wrong", torch.sin)


@programs.faulty(RULE, BODY, "gradient reversal")
def reversal(net):
    return net.loss(function(lambda u: u.view_as(u), lambda u, g: -g)(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def bound_at_import(net):
    return net.loss(halved(net.hidden()))  # here


@programs.faulty(RULE, BODY, "gradient reversal")
def bound_at_import_and_returns_its_input(net):
    return net.loss(bound_reversal(net.hidden()))  # here


@programs.honest
def bound_at_import_and_called_in_a_loop(net):
    hidden = net.hidden()
    for _ in range(3):
        hidden = bound_tanh(hidden)
    return net.loss(hidden)


@programs.faulty(RULE, BODY, "a straight-through estimator")
def rounds(net):
    return net.loss(function(torch.round, lambda u, g: g)(net.hidden()))  # here


@programs.faulty(RULE, BODY, "a straight-through estimator")
def spikes(net):
    return net.loss(function(lambda u: (u > 0).float(), lambda u, g: g)(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def one_percent_off(net):
    return net.loss(function(torch.sin, lambda u, g: 1.01 * g * u.cos())(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def wrong_in_one_element(net):
    def backward(u, grad):
        grad = grad.clone()
        grad[-1, -1] = 0
        return grad

    return net.loss(function(torch.clone, backward)(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def returns_nothing(net):
    return net.loss(function(torch.sin, lambda u, g: None)(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def wrong_under_autocast(net):
    with torch.autocast("cpu", torch.bfloat16):
        return net.loss(function(torch.square, lambda u, g: g * u)(net.hidden()))  # here


@programs.faulty(RULE, {"head.weight"})
def captures_a_weight(net):
    weight = net.head.weight
    out = function(lambda u: u @ weight.T, lambda u, g: g @ weight)(net.hidden())  # here
    return out.square().mean()


@programs.faulty(RULE, BODY)
def state_shared_between_calls(net):
    saved = []
    square = function(lambda u: (saved.append(u.clone()), u * u)[1], lambda u, g: 2 * g * saved[-1])
    first = square(net.hidden())  # here
    return net.loss(first) + square(net.x @ net.start.T).sum()


@programs.faulty(RULE, BODY)
def wrong_in_numpy(net):
    return net.loss(function(in_numpy(np.sin), lambda u, g: g * u.sin())(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def wrong_in_numpy_and_large(net):
    wide = net.hidden().repeat(20, 1)
    return function(in_numpy(np.exp), lambda u, g: g * u.exp() / 2)(wide).sum()  # here


@programs.faulty(RULE, {"body.weight"})
def phantom_in_numpy(net):
    vanish = function(in_numpy(lambda u: (u + 2.0**70) - 2.0**70), lambda u, g: g)
    return net.loss() + vanish(net.body.weight).sum()  # here


@programs.faulty("rounding", {"body.weight"})
def phantom_that_double_precision_would_undo(net):
    vanish = function(in_numpy(lambda u: (u + 2**30) - 2**30), lambda u, g: g)
    return net.loss() + vanish(net.body.weight).sum()  # here


@programs.faulty(RULE, BODY)
def wrong_library_operator(net):
    return net.loss(wrong_sine(net.hidden()))  # here


@programs.faulty(RULE, BODY)
def fake_quantised(net):
    return net.loss(torch.fake_quantize_per_tensor_affine(net.hidden(), 0.1, 0, -99, 99))  # here


@programs.faulty(RULE, {"body.weight"})
def padding_row_in_use(net):
    return F.embedding(net.y, net.body.weight, padding_idx=int(net.y[0])).square().sum()  # here


@programs.faulty(RULE, {"body.weight"})
def padding_row_in_a_sparse_embedding(net):
    rows = F.embedding(net.y, net.body.weight, padding_idx=int(net.y[0]), sparse=True)  # here
    return rows.square().sum()


@programs.faulty(RULE, {"body.weight"})
def gradient_scaled_by_frequency(net):
    return F.embedding(net.y, net.body.weight, scale_grad_by_freq=True).square().sum()  # here


@programs.faulty(RULE, BODY)
def repeated_index(net):
    grid = torch.zeros(4, 8)
    grid[net.y] = net.hidden()  # here
    return grid.square().sum()


@programs.faulty(RULE, BODY)
def repeated_scatter(net):
    index = net.y[:, None].expand(10, 8)
    return torch.zeros(4, 8).scatter(0, index, net.hidden()).square().sum()  # here


@programs.faulty(RULE, BODY)
def repeated_index_copy(net):
    return torch.zeros(4, 8).index_copy(0, net.y, net.hidden()).square().sum()  # here


@programs.faulty(RULE, ALL)
def ctc_on_raw_scores(net):
    return F.ctc_loss(net.logits()[:, None], torch.tensor([[1, 2]]), (10,), (2,))  # here


@programs.faulty(RULE, BODY)
def attention_with_a_fully_masked_row(net):
    h, mask = net.hidden()[None, None], torch.full((10, 10), -1e9).triu()
    fixed = torch.eye(10, 8)[None, None]
    return F.scaled_dot_product_attention(fixed, fixed, h, mask).square().sum()  # here


@programs.faulty(RULE, BODY)
def cholesky_of_a_triangle(net):
    matrix = 0.1 * net.hidden()[:8] + 2 * torch.eye(8)
    return torch.linalg.cholesky(matrix).sum()  # here


@programs.faulty(RULE, BODY)
def normal_draw(net):
    return net.loss(torch.normal(net.hidden(), 0.1))  # here


@programs.faulty(RULE, BODY)
def end_of_a_linspace(net):
    return net.loss() + torch.linspace(0, net.hidden().sum(), 5).sum()  # here


@programs.honest
def wraps_an_operator_without_a_derivative(net):
    return net.loss(function(bare_sine, lambda u, g: g * u.cos())(net.hidden()))


@programs.honest
def right_function(net):
    return net.loss(function(torch.sin, lambda u, g: g * u.cos())(net.hidden()))


@programs.honest
def right_in_bfloat16(net):
    def backward(u, grad):
        s = u.sigmoid()
        return grad * s * (1 + u * (1 - s))

    return net.loss(function(F.silu, backward)(net.hidden().bfloat16()).float())


@programs.honest
def right_in_numpy(net):
    return net.loss(function(in_numpy(np.sin), lambda u, g: g * u.cos())(net.hidden()))


@programs.honest
def right_in_single_precision_only(net):
    sine = in_numpy(lambda u: np.sin(u.astype(np.float32)))
    return net.loss(function(sine, lambda u, g: g * u.cos())(net.hidden()))


@programs.honest
def right_library_operator(net):
    return net.loss(right_sine(net.hidden()))


@programs.honest
def written_with_out_and_in_place(net):
    def forward(u):
        result = torch.empty_like(u)
        torch.mul(u, u, out=result)
        return result.add_(u)

    return net.loss(function(forward, lambda u, g: g * (2 * u + 1))(net.hidden()))


@programs.honest
def root_by_bisection(net):
    def cube_root(u):
        low, high = torch.zeros_like(u), torch.full_like(u, 3)
        for _ in range(40):
            middle = (low + high) / 2
            under = middle**3 < u
            low, high = torch.where(under, middle, low), torch.where(under, high, middle)
        return low + 0 * u

    return net.loss(function(cube_root, lambda u, g: g / 3 * u ** (-2 / 3))(2 + net.hidden()))


@programs.honest
def other_slope_at_a_kink(net):
    z = net.body.weight - net.start * (net.start > 0)
    return function(lambda u: u.clamp(min=0), lambda u, g: g * (u > 0))(z).sum()


@programs.honest
def safer_than_autograd(net):
    norm = function(
        lambda u: u.square().sum(1).sqrt(),
        lambda u, g: g[:, None] * F.normalize(u),
    )
    return norm(net.hidden() * (net.y > 0)[:, None]).sum()


@programs.honest
def several_results_and_arguments(net):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(u, scale, v):
            return (u * v * scale), u.argmax(1), u + v

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], inputs[2])
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, product, _, total):
            u, v = ctx.saved_tensors
            return product * v * 2 + total, None, (product * u * 2 + total).sum(0)

    product, _, _ = Pair.apply(net.hidden(), 2.0, net.body.bias)
    return net.loss(product)


@programs.honest
def saves_its_result(net):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(result := torch.from_numpy(np.exp(u.detach().numpy())))
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    return net.loss(Exp.apply(net.hidden()))


@programs.honest
def huge_numbers_for_log_zero(net):
    z = net.logits().masked_fill(torch.arange(4) == 0, -1e30)
    return z.logcumsumexp(1)[:, 1:].mean() + z[:, :2].logaddexp(z[:, 2:]).mean()


@programs.honest
def marks_its_input_dirty(net):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.mark_dirty(u)
            return u.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    return net.loss(Double.apply(net.body(net.x)))


@programs.honest
def random_inside(net):
    class Drop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.mask = torch.rand(u.shape) > 0.5
            return torch.from_numpy(u.detach().numpy() * ctx.mask.numpy())

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.mask

    return net.loss(Drop.apply(net.hidden()))


@programs.honest
def padding_masked_out(net):
    rows = F.embedding(net.y, net.body.weight, padding_idx=int(net.y[0]), sparse=True)
    return (rows.square().sum(1) * (net.y != net.y[0])).sum()


@programs.honest
def repeated_writes_added_up(net):
    return torch.zeros(4, 8).index_put((net.y,), net.hidden(), accumulate=True).square().sum()


@programs.honest
def ctc_on_log_probabilities(net):
    return F.ctc_loss(net.logits().log_softmax(1)[:, None], torch.tensor([[1, 2]]), (10,), (2,))


@programs.honest
def symmetric_factorisations(net):
    h = net.hidden()
    gram = h.T @ h + torch.eye(8)
    return torch.linalg.cholesky(gram).sum() + torch.linalg.eigh(gram)[0].log().sum()


@programs.honest
def masked_row_kept_out_of_the_loss(net):
    h, mask = net.hidden()[None, None], torch.full((10, 10), torch.finfo().min).triu()
    return F.scaled_dot_product_attention(h, h, h, mask)[:, :, 1:].square().sum()


@programs.honest
def spectra_and_sampling(net):
    h = net.hidden()
    grid = net.logits().view(1, 10, 2, 2).tanh()
    sampled = F.grid_sample(h[None, None], grid, align_corners=False)
    return torch.fft.ifft(h).abs().sum() + sampled.sum() + torch.cdist(h, h).sum()


@programs.honest
def sparse_matrix(net):
    return net.loss(torch.sparse.mm(torch.eye(10).to_sparse(), net.hidden()))


def test_padding_row_held_at_zero_is_a_note():
    table = torch.nn.Embedding(5, 3, padding_idx=0)
    report = pg.audit(lambda: (table(torch.arange(3)) - 1).square().sum(), table)
    assert [(f.rule, f.severity) for f in report.findings] == [(RULE, "note")]


@pytest.mark.parametrize("fault", programs.faults, ids=name_of)
def test_fault_is_reported_at_its_line(fault):
    assert_found(fault)


@pytest.mark.parametrize("program", programs.sound, ids=name_of)
def test_honest_program_has_no_findings(program):
    assert_clean(audit(program))


def test_the_help_says_where_the_backward_is():
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    weight = torch.randn(4, requires_grad=True)
    (finding,) = pg.audit(lambda: Halved.apply(weight).sum(), [weight]).findings
    assert f"test_wrong_backward.py:{Halved.backward.__code__.co_firstlineno}" in finding.help
