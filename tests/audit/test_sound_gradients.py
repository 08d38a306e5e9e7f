"""Correct code of an unusual form, each beside a fault of the same form."""

import contextlib

import pytest
import torch
from audit.kit import Net, assert_clean, audit

pytestmark = pytest.mark.usefixtures("either_size")
BIAS = Net().body.bias.detach()


def rules(program):
    return [(finding.rule, finding.severity) for finding in audit(program).findings]


def implicit_layer(again):
    """Its backward runs the layer `again`, and asks autograd for the weights' gradients."""

    def program(net):
        class Layer(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *weights):
                return net.hidden()

            @staticmethod
            def backward(ctx, grad):
                with torch.enable_grad():
                    return torch.autograd.grad(again(net), [*net.body.parameters()], grad)

        return net.loss(Layer.apply(*net.body.parameters()))

    return program


def test_backward_that_calls_autograd_is_judged_by_what_it_returns():
    assert_clean(audit(implicit_layer(lambda net: net.hidden())))
    assert rules(implicit_layer(lambda net: 2 * net.hidden())) == [("wrong-backward", "error")]


def test_phantom_in_the_forward_that_a_backward_runs_is_named():
    program = implicit_layer(lambda net: net.hidden() + ((2.0**30 + net.body.bias) - 2.0**30))
    (finding,) = audit(program).findings
    assert (finding.rule, finding.params) == ("rounding", ["body.bias"])


@pytest.mark.parametrize(("slope", "found"), [(2, []), (3, [("wrong-backward", "error")])])
def test_reversible_layer_that_frees_its_input_is_audited(slope, found):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            result = 2 * u
            u.untyped_storage().resize_(0)
            return result

        @staticmethod
        def backward(ctx, grad):
            return slope * grad

    report = audit(lambda net: net.loss(Reversible.apply(net.hidden().clone())))
    assert [(f.rule, f.severity) for f in report.findings] == found
    assert report.complete


def test_subgradient_at_ties_behind_a_kink_is_no_finding():
    def program(net):
        silent = net.body.bias - BIAS
        scores = (net.x * (net.y[:, None] > 1)) @ net.body.weight.T + silent
        groups = (torch.arange(10) % 5)[:, None].expand(10, 8)
        pooled = torch.zeros(5, 8).scatter_reduce(
            0, groups, scores.relu(), "amax", include_self=False
        )
        return (pooled * net.start.T[:5]).sum()

    assert_clean(audit(program))


def test_gap_that_nearly_cancels_and_moves_no_weight_is_a_note():
    def leaky_shift(leak):
        def program(net):
            logits = net.logits()
            shift = logits.mean(1, keepdim=True).detach()
            term = ((logits - shift).logsumexp(1) + (1 + leak) * shift[:, 0]).mean()
            return net.loss() + 0.01 * term

        return program

    assert rules(leaky_shift(0.0)) == []
    assert rules(leaky_shift(2e-3)) == [("stop-gradient", "note")]
    assert rules(leaky_shift(0.5)) == [("stop-gradient", "warning")]


def test_faint_detached_term_is_a_warning_however_little_it_moves():
    def program(net):
        return net.loss() + 1e-7 * net.body.weight.square().sum().detach()

    assert rules(program) == [("stop-gradient", "warning")]


def test_loss_whose_value_is_added_up_in_python_is_no_finding_if_it_comes_out_the_same():
    def estimator(weight):
        def program(net):
            fit, penalty = net.loss(), net.body.weight.square().sum()
            total, surrogate = fit.item() + weight * penalty.item(), fit + penalty
            return total + (surrogate - surrogate.item())

        return program

    assert rules(estimator(1)) == []
    assert ("stop-gradient", "warning") in rules(estimator(3))


def test_stretch_with_autograd_off_is_one_finding_even_if_the_switch_is_out_of_sight():
    def program(net):
        context = torch.no_grad() if net.training else contextlib.nullcontext()
        with context:
            first = net.logits()
        return (first * net.logits()).sum()

    (finding,) = audit(program).findings
    assert len(finding.params) == 4


def adjoint_method(steps, sign=1):
    """Euler's method, with a backward that integrates the state and its adjoint in reverse."""

    def program(net):
        def field(state):
            return net.body(state).tanh()[:, :6] / steps

        class Solve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *weights):
                state = net.x
                for _ in range(steps):
                    state = state + field(state)
                ctx.end = state
                return state.clone()

            @staticmethod
            @torch.enable_grad()
            def backward(ctx, adjoint):
                state, totals = ctx.end, [0, 0]
                for _ in range(steps):
                    change = field(state := state.detach().requires_grad_())
                    back, *parts = torch.autograd.grad(change, [state, *weights], adjoint)
                    state, adjoint = state - change, adjoint + sign * back
                    totals = tuple(map(torch.add, parts, totals))
                return totals

        weights = [*net.body.parameters()]
        return Solve.apply(*weights).square().mean()

    return program


def test_discretisation_error_of_the_adjoint_method_is_a_note_and_a_wrong_sign_is_not():
    assert rules(adjoint_method(30)) == [("wrong-backward", "note")]
    assert rules(adjoint_method(30, sign=-1)) == [("wrong-backward", "error")]
    assert rules(implicit_layer(lambda net: 1.02 * net.hidden())) == [("wrong-backward", "error")]


@pytest.mark.parametrize(
    ("series", "factor", "severity"),
    [
        (lambda u: u - u**3 / 6, 1, "error"),
        (lambda u: u - u**3 / 6 + u**5 / 120, 1, "note"),
        (torch.sin, 1.005, "error"),
    ],
)
def test_series_with_the_exact_functions_slope_is_a_note_if_it_is_close(series, factor, severity):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(u)
            return series(u)

        @staticmethod
        def backward(ctx, grad):
            return factor * grad * ctx.saved_tensors[0].cos()

    found = rules(lambda net: net.loss(Sine.apply(1.6 * net.hidden())))
    assert found == [("wrong-backward", severity)]
