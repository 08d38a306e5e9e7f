"""`watch` on compiled training: the same weights and the same compilations as without it."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import phantomgrad as pg

STEPS = 12


def aot(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def inductor_model(model, optimizer):
    compiled = torch.compile(model, fullgraph=True)
    return lambda x, y: descend(F.cross_entropy(compiled(x), y), optimizer)


def changing_batch_size(model, optimizer):
    loss, sizes = aot(lambda x, y: F.cross_entropy(model(x), y)), iter(range(4, 99))

    def step(x, y):
        size = next(sizes)
        descend(loss(x[:size], y[:size]), optimizer)

    return step


def whole_step(model, optimizer):
    @aot
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    return step


def compiled_optimizer(model, optimizer):
    update = aot(lambda: optimizer.step())

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        update()

    return step


def accumulation_and_evaluation(model, optimizer):
    model.compile(backend="aot_eager")

    def step(x, y):
        optimizer.zero_grad()
        for part in zip(x.chunk(2), y.chunk(2), strict=True):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(model(part[0]), part[1]) / 2
            loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(x)
        model.train()

    return step


def weights_used_directly(model, optimizer):
    def loss(x, y):
        weight = model[0].weight
        decay = weight[:2].square().sum() + 0 * (weight.data.sum() > weight.detach().mean())
        return F.cross_entropy(model(x), y) + 1e-3 * decay

    compiled = aot(loss, fullgraph=True)
    return lambda x, y: descend(compiled(x, y), optimizer)


def train(prepare, *, watched):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    model = nn.Sequential(*layers)
    inputs, labels = torch.randn(STEPS, 16, 8), torch.randint(3, (STEPS, 16))
    with pg.watch(model, every=3) if watched else contextlib.nullcontext() as watcher:
        step = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        for x, y in zip(inputs, labels, strict=True):
            step(x, y)
    return model.state_dict(), dict(counters["stats"]), watcher and watcher.report


@pytest.mark.parametrize(
    "prepare",
    [
        inductor_model,
        changing_batch_size,
        whole_step,
        compiled_optimizer,
        accumulation_and_evaluation,
        weights_used_directly,
    ],
)
def test_watching_changes_neither_the_weights_nor_what_is_compiled(prepare):
    weights, graphs, _ = train(prepare, watched=False)
    watched_weights, watched_graphs, report = train(prepare, watched=True)
    torch.testing.assert_close(watched_weights, weights, rtol=0, atol=0)
    assert watched_graphs == graphs
    assert report.ok, report
    # Dynamo leaves a bare `Sequential` eager, and torch 2.9 hides eager work in a compiled call.
    is_hidden = prepare is accumulation_and_evaluation and torch.__version__ < "2.10"
    assert report.complete != is_hidden, report
    assert len(report.timeline.audited) >= STEPS // 3


def late_phantom(model, optimizer):
    @aot
    def loss(x, y, awake):
        weight = model[0].weight
        term = ((2.0**30 + weight) - 2.0**30).sum() if awake else 0  # here
        return F.cross_entropy(model(x), y) + term

    steps = iter(range(STEPS))
    return lambda x, y: descend(loss(x, y, next(steps) >= 7), optimizer)


def test_a_phantom_that_starts_late_in_compiled_code_is_reported_at_its_line():
    *_, report = train(late_phantom, watched=True)
    source, start = inspect.getsourcelines(late_phantom)
    line = start + next(n for n, text in enumerate(source) if "# here" in text)
    assert [(f.rule, f.line, f.params) for f in report.findings] == [
        ("rounding", line, ["0.weight"])
    ]
