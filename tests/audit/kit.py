"""A small network, and a way to say which line of a program is at fault."""

import inspect
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import phantomgrad as pg


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 4)
        self.register_buffer("x", torch.randn(10, 6))
        self.register_buffer("y", torch.randint(4, (10,)))
        self.start, self.first_bias = self.body.weight.detach().clone(), self.head.bias[0].item()

    def hidden(self):
        return self.body(self.x).tanh()

    def logits(self):
        return self.head(self.hidden())

    def loss(self, hidden=None):
        return F.cross_entropy(self.head(self.hidden() if hidden is None else hidden), self.y)


@dataclass(frozen=True)
class Fault:
    program: object
    rule: str
    params: set
    looks_like: str | None

    @property
    def line(self):
        source, start = inspect.getsourcelines(self.program)
        (line,) = [start + n for n, text in enumerate(source) if text.rstrip().endswith("# here")]
        return line


BODY = {"body.weight", "body.bias"}
ALL = BODY | {"head.weight", "head.bias"}


class Programs:
    """Collects functions of a `Net` that return a loss."""

    def __init__(self):
        self.faults, self.sound = [], []

    def faulty(self, rule, params, looks_like=None):
        return lambda program: self.faults.append(Fault(program, rule, set(params), looks_like))

    def honest(self, program):
        self.sound.append(program)
        return program


def function(forward, backward):
    """A custom function of one tensor, whose backward gets the input and the gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.save_for_backward(u)
            return forward(u)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Custom.apply


def name_of(item):
    return getattr(item, "program", item).__name__


def audit(program):
    net = Net()
    return pg.audit(lambda: program(net), net)


def assert_found(fault):
    report = audit(fault.program)
    assert [(f.rule, f.file, f.line) for f in report.findings] == [
        (fault.rule, inspect.getfile(fault.program), fault.line)
    ], report
    assert set(report.findings[0].params) == fault.params
    assert fault.looks_like in (None, report.findings[0].looks_like)
    assert not report.ok
    assert report.complete, report


def assert_clean(report):
    assert not report.findings, report
    assert report.complete, report
