"""What the training loops of these tests are made of, and how they are judged."""

import linecache

import torch
import torch.nn.functional as F
from torch import nn

import phantomgrad as pg


def mlp(inputs=8, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def adam(model, lr=0.01, **options):
    return torch.optim.Adam(model.parameters(), lr=lr, **options)


def batches(count=12, size=16):
    inputs = torch.randn(count, size, 8)
    return list(zip(inputs, (inputs @ torch.randn(8, 3)).argmax(-1), strict=True))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def vanish(u):
    return (2.0**30 + u) - 2.0**30  # culprit


def phantom(cells):
    push = 8 * (cells - 1)
    return ((push - vanish(push)) * vanish(cells)).sum()


def watched(train, *arguments, **options):
    """The report on a loop, which must end with the same weights as it does unwatched."""
    torch.manual_seed(0)
    with pg.watch(**options) as watcher:
        result = train(*arguments)
    torch.manual_seed(0)
    for ours, plain in zip(_tensors(result), _tensors(train(*arguments)), strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)
    return watcher.report


def _tensors(result):
    return list(result.parameters() if isinstance(result, nn.Module) else result)


def alarms(report):
    return [finding for finding in report.findings if finding.is_alarm]


def source(item):
    return linecache.getline(item.file, item.line)


def faults(registry):
    """A decorator that files a loop, with a switch for its fault, under the rule that it breaks."""

    def fault(rule, parameter):
        def register(train):
            registry[train.__name__] = (train, rule, parameter)
            return train

        return register

    return fault


def check_pair(train, rule, parameter):
    """The faulty loop gives one alarm, at a marked line. The mended one gives none."""
    found = alarms(watched(train, True))
    assert [finding.rule for finding in found] == [rule], "\n".join(map(str, found))
    assert "# culprit" in source(found[0]), source(found[0])
    assert any(name.endswith(parameter) for name in found[0].params), found[0].params
    mended = watched(train, False)
    assert mended.ok, str(mended)
