"""`audit` on compiled code. Most programs use aot_eager, which is the quickest to compile."""

import copy
import gc
import inspect

import pytest
import torch
import torch._functorch.config as partitioner
import torch.nn.functional as F
from audit.kit import BODY, Net, assert_clean
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg
from phantomgrad import lab

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def aot(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def line_in(function):
    source, start = inspect.getsourcelines(function)
    (line,) = [start + n for n, text in enumerate(source) if text.rstrip().endswith("# here")]
    return line


def assert_one(report, rule, function, params):
    assert [(f.rule, f.line) for f in report.findings] == [(rule, line_in(function))], report
    assert report.findings[0].file == __file__
    assert set(report.findings[0].params) == set(params)


def vanish(u, constant):
    return (constant + u) - constant  # here


def phantom_loss(net):
    return net.loss() + (vanish(net.body.weight, 2.0**30) * net.start).sum()


def miscompiling(op, change, *, forward=False, draws=False):
    """A back end that applies `change` to what `op` gives in one pass. It may draw its own way."""

    def compiler(faulty):
        class Changed(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                if draws and target is aten.native_dropout.default:
                    torch.rand(1)
                result = super().call_function(target, args, kwargs)
                return change(result) if faulty and target is op else result

        return lambda module, _: make_boxed_func(Changed(module).run)

    return aot_autograd(fw_compiler=compiler(forward), bw_compiler=compiler(not forward))


# Findings inside compiled code


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_phantom_is_reported_at_its_expression(backend, warm):
    net, loss = Net(), torch.compile(phantom_loss, backend=backend, fullgraph=True)
    if warm:
        loss(net).backward()
    compiled = pg.audit(lambda: loss(net), net)
    assert_one(compiled, "rounding", vanish, ["body.weight"])
    assert compiled.complete, compiled
    eager = pg.audit(lambda: phantom_loss(net), net)
    assert compiled.findings[0].location.frames[:2] == eager.findings[0].location.frames[:2]
    assert compiled.findings[0].stack[1].function.endswith("<lambda>")
    assert [term.line for term in compiled.terms] == [term.line for term in eager.terms]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad


def detached(net):
    hidden = net.hidden()
    return net.loss(hidden * hidden.detach())  # here


def switched_off(net):
    with torch.no_grad():  # here
        scale = net.hidden()
    return net.loss(net.hidden() * scale)


def custom(net):
    return net.loss(Halved.apply(net.hidden()))  # here


def hooked(net):
    hidden = net.hidden()
    hidden.register_hook(lambda grad: -grad)  # here
    return net.loss(hidden)


def after_a_graph_break(net):
    hidden = net.hidden()
    torch._dynamo.graph_break()
    return net.loss(hidden * hidden.detach())  # here


@pytest.mark.parametrize(
    ("program", "rule"),
    [
        (detached, "stop-gradient"),
        (switched_off, "stop-gradient"),
        (after_a_graph_break, "stop-gradient"),
        (custom, "wrong-backward"),
        (hooked, "gradient-hook"),
    ],
)
def test_a_fault_in_the_source_is_reported_once_at_its_line(program, rule):
    net, loss = Net(), aot(program)
    report = pg.audit(lambda: loss(net), net)
    assert_one(report, rule, program, BODY)
    assert report.findings[0].location.frames[0].function == program.__name__
    assert report.complete, report


def test_audit_that_is_given_up_does_not_break_on_donated_buffers(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
    compiled, x = torch.compile(model, backend="aot_eager"), torch.randn(5, 4)
    compiled(x).sum().backward()
    earlier = compiled(x)
    assert not pg.audit(lambda: earlier.sum(), model).ok
    earlier.sum().backward()
    monkeypatch.setenv("PHANTOMGRAD_MEMORY_MB", "0")
    report = pg.audit(lambda: compiled(x).sum(), model)
    assert "would not fit" in report.unchecked[0].reason
    assert not report.ok


def test_a_compiled_teacher_under_no_grad_is_a_break():
    net = Net()
    hidden = aot(net.hidden)

    def loss():
        with torch.no_grad():  # here
            scale = hidden()
        return net.loss(hidden() * scale)

    assert_one(pg.audit(loss, net), "stop-gradient", loss, BODY)


# Faults of the compiler


def dropping(net):
    return F.dropout(net.hidden(), 0.1)


def audit_call(net, compiled):
    return pg.audit(lambda: net.loss(compiled(net)), net)  # here


def test_a_backward_that_redraws_dropout_is_reported():
    with partitioner.patch(activation_memory_budget=0.0):
        report = audit_call(Net(), aot(dropping))
    assert_one(report, "recompute", audit_call, BODY)
    assert "random numbers" in report.findings[0].message


@pytest.mark.parametrize(
    ("factor", "draws"), [(1.01, False), (0.0, False), (1.1, True), (0.0, True), (-1.0, True)]
)
def test_a_miscompiled_backward_is_reported(factor, draws):
    backend = miscompiling(aten.tanh_backward.default, lambda grad: grad * factor, draws=draws)
    report = audit_call(Net(), torch.compile(dropping, backend=backend))
    assert_one(report, "wrong-backward", audit_call, report.findings[0].params)
    assert set() < set(report.findings[0].params) <= BODY


def test_a_miscompiled_forward_is_reported():
    backend = miscompiling(aten.addmm.default, lambda x: x * 1.2, forward=True)
    report = audit_call(Net(), torch.compile(Net.hidden, backend=backend))
    assert [f.rule for f in report.findings] == ["wrong-backward"]


def test_a_gradient_that_only_compiled_code_makes_nan_is_reported():
    backend = miscompiling(aten.tanh_backward.default, lambda grad: grad * torch.nan)
    report = audit_call(Net(), torch.compile(Net.hidden, backend=backend))
    assert_one(report, "precision", audit_call, BODY)


def test_overwriting_what_a_compiled_backward_needs_is_reported():
    net = Net()
    head = aot(lambda hidden: net.head(hidden))

    def loss():
        hidden = net.body(net.x) * 2
        logits = head(hidden)
        hidden.data.zero_()  # here
        return F.cross_entropy(logits, net.y)

    assert_one(pg.audit(loss, net), "recompute", loss, ["head.weight"])


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_code_whose_graph_is_gone_is_checked_from_outside(factor, monkeypatch):
    net = Net()
    faulty = miscompiling(aten.tanh_backward.default, lambda grad: grad * factor)
    compiled = torch.compile(Net.hidden, backend=faulty)
    compiled(net)
    monkeypatch.setattr("phantomgrad._torch.dynamo._find_module", lambda *_: None)
    report = audit_call(net, compiled)
    assert [f.rule for f in report.findings] == ["wrong-backward"] * (factor != 1)
    assert ["run eagerly" in entry.reason for entry in report.unchecked] == [True]


# Honest compiled code


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.norm = nn.BatchNorm1d(16)
        self.tokens = torch.randint(50, (4, 8))

    def forward(self):
        hidden = self.norm(self.layer(self.embed(self.tokens)).flatten(0, 1))
        return F.cross_entropy(hidden @ self.embed.weight.T, self.tokens.roll(1, 1).flatten())


def test_inductors_fusion_and_random_stream_raise_no_alarm_and_leave_no_mark():
    model = Block()
    compiled = torch.compile(model, fullgraph=True)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu"):
        assert_clean(pg.audit(compiled, model))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("hidden_detach", [False, True])
def test_a_phantom_that_inductor_cancels_is_no_finding(hidden_detach):
    torch.manual_seed(0)
    weight = torch.rand(32, dtype=torch.bfloat16, requires_grad=True)
    target = torch.rand(32, dtype=torch.bfloat16)

    def loss():
        push = weight - target if hidden_detach else target
        push = push - vanish(push, 2.0**9) if hidden_detach else push
        return (push * vanish(weight, 2.0**9)).sum() + weight.square().mean()

    assert [f.rule for f in pg.audit(loss, [weight]).findings] == ["rounding"]
    assert_clean(pg.audit(torch.compile(loss), [weight]))


def checkpointed_inside(net):
    inner = aot(lambda: checkpoint(dropping, net, use_reentrant=False, preserve_rng_state=False))
    return net.loss(inner())


def checkpointed_outside(net):
    return net.loss(checkpoint(aot(dropping), net, use_reentrant=False))


def reentrant_with_other_draws(net):
    drop = torch.compile(lambda h: F.dropout(h, 0.3), backend=miscompiling(None, None, draws=True))
    return net.loss(checkpoint(drop, net.hidden(), use_reentrant=True))


def writes_its_argument(net):
    hidden = net.body(net.x)
    extra = aot(lambda h: h.mul_(2).sin().sum())(hidden)
    return net.loss(hidden) + extra


def returns_views_and_constants(net):
    first, second, index = aot(lambda h: (h[:, :4], h.cos().t(), h.argmax(1)))(net.hidden())
    return first.square().sum() + second.gather(0, index[None]).sum()


def expanded_and_strided_arguments(net):
    backend = miscompiling(None, None, draws=True)
    mix = torch.compile(lambda a, b: F.dropout(a * b, 0.1).tanh(), backend=backend)
    return mix(net.head.bias.expand(10, 4), net.hidden()[:, ::2]).square().sum()


def dynamic_and_called_twice(net):
    head = aot(lambda h: net.head(h).square().sum() / h.shape[0], dynamic=True)
    return head(net.hidden()) + head(net.hidden()[:7])


def inside_a_custom_function(net):
    square = aot(lambda x: x * x)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return square(x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    return net.loss(Square.apply(net.hidden()))


def sparse_gradient(net):
    return aot(lambda: F.embedding(net.y, net.body.weight, sparse=True).square().sum())()


def wrapped_by_its_back_end(net):
    return torch.compile(Net.loss, backend=lambda module, _: lambda *args: module(*args))(net)


@pytest.mark.parametrize(
    "program",
    [
        checkpointed_inside,
        checkpointed_outside,
        writes_its_argument,
        returns_views_and_constants,
        expanded_and_strided_arguments,
        dynamic_and_called_twice,
        inside_a_custom_function,
        sparse_gradient,
        wrapped_by_its_back_end,
    ],
)
def test_honest_compiled_code_has_no_findings(program):
    net = Net()
    assert_clean(pg.audit(lambda: program(net), net))


def view_written_afterwards(net):
    first, second = aot(lambda h: ((h + 1)[:5], h.t()))(net.hidden() * 1)
    return second.mul_(2).square().sum() + first.sum()


def gradient_taken_in_forward(net):
    x = net.x.clone().requires_grad_()
    logits = aot(lambda x: net.head(net.body(x).tanh()))
    (push,) = torch.autograd.grad(logits(x).sum(), x)
    return logits(net.x + 0.1 * push).square().sum()


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (view_written_afterwards, "changed in place"),
        (gradient_taken_in_forward, "counts as data"),
        (reentrant_with_other_draws, "other random numbers"),
    ],
)
def test_what_cannot_be_followed_is_unchecked(program, reason):
    net = Net()
    report = pg.audit(lambda: program(net), net)
    assert not report.findings, report
    assert [reason in entry.reason for entry in report.unchecked] == [True], report


# The audit leaves compiled code as it is


def test_the_audit_runs_compiled_code_and_compiles_nothing_again():
    counts = {"compiled": 0, "run": 0}

    def backend(module, _):
        counts["compiled"] += 1

        def run(*args):
            counts["run"] += 1
            return module(*args)

        return run

    net, loss = Net(), torch.compile(custom, backend=backend, fullgraph=True)
    for audited in (True, False, True):
        with torch.compiler.set_stance("fail_on_recompile" if counts["compiled"] else "default"):
            pg.audit(lambda: loss(net), net) if audited else loss(net).backward()
    assert counts == {"compiled": 1, "run": 3}


def test_the_audit_keeps_no_tensor_alive():
    net, loss = Net(), aot(hooked)

    def tensors():
        pg.audit(lambda: loss(net), net)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    first = tensors()
    assert tensors() <= first


def test_a_graph_from_before_the_audit_survives_it_beside_compiled_code():
    net = Net()
    loss, older = aot(lambda: net.logits().tanh().sin().sum()), net.head.bias.exp()
    loss().backward()
    report = pg.audit(lambda: loss() + older.sum(), net)
    assert (report.ok, len(report.unchecked)) == (True, 1)
    older.sum().backward()


# The lab's own primitives


def test_the_labs_phantom_compiles_whole_and_is_still_found():
    theta = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    loss = aot(lambda: lab.transition_loss(theta, lambda t: t.roll(1)), fullgraph=True)
    assert [f.rule for f in pg.audit(loss, [theta]).findings] == ["rounding"]
    assert loss() == 0
    assert (theta - torch.autograd.grad(loss(), theta)[0]).tolist() == [3, 1, 2]


def test_the_compiled_phantom_refuses_a_value_outside_its_window():
    phantom = aot(lambda u: lab.phantom_identity(u, constant=2.0**30), fullgraph=True)
    assert phantom(torch.tensor([-32.0, 64.0])).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="outside the window"):
        phantom(torch.tensor([-33.0, 0.0]))
