"""How an audit's time and memory grow with ten times the depth, the batch and the operations.

Linear growth reads 10 or less. The plain step's own growth is beside it. Last comes the
host's time for each operation, on a graph whose operations are too small to count.
"""

import torch
from _measure import peak_bytes, seconds
from torch import nn

import phantomgrad as pg
from phantomgrad._torch.dispatch import Mode


def network(depth, batch):
    model = nn.Sequential(
        *(m for _ in range(depth) for m in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()))
    )
    x = torch.randn(batch, 256)
    return model, lambda: (model(x) - x).square().mean()


def chain(operations):
    model = nn.ParameterList([torch.randn(16)])

    def loss():
        state = weight = model[0]
        for _ in range(operations // 3):
            state = (0.5 * state + weight).sin()
        return state.sum()

    return model, loss


def unrolled(steps):
    cell, inputs = nn.GRUCell(16, 32), torch.randn(steps, 8, 16)

    def loss():
        state = None
        for x in inputs:
            state = cell(x, state)
        return state.square().mean()

    return cell, loss


def per_operation(model, loss):
    operations = []
    with Mode(lambda op, args, kwargs: operations.append(op) or op(*args, **kwargs)):
        loss()
    plain = min(seconds(lambda: loss().backward()) for _ in range(3))
    audit = min(seconds(lambda: pg.assert_faithful(loss, model, strict=True)) for _ in range(2))
    print(
        f"a GRU unrolled 2,000 times: {audit / plain:.0f} steps, or"
        f" {1e3 * audit / len(operations):.2f} ms for each of {len(operations):,} operations"
        f" ({1e3 * plain / len(operations):.3f} plain)"
    )


def costs(model, loss, repeats):
    def plain():
        loss().backward()
        model.zero_grad()

    def audit():
        pg.assert_faithful(loss, model, strict=True)

    weights = sum(p.nbytes for p in model.parameters())
    times = [min(seconds(work) for _ in range(repeats)) for work in (audit, plain)]
    return *times, *(weights + peak_bytes(work) for work in (audit, plain))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, small, large, repeats in (
        ("depth 8 to 80", network(8, 256), network(80, 256), 3),
        ("batch 256 to 2,560", network(8, 256), network(8, 2560), 3),
        ("10,000 to 100,000 operations", chain(10_000), chain(100_000), 1),
    ):
        growth = [
            b / a for a, b in zip(costs(*small, repeats), costs(*large, repeats), strict=True)
        ]
        print(
            "{}: time {:.1f}x (plain {:.1f}x), memory {:.1f}x (plain {:.1f}x)".format(name, *growth)
        )
    per_operation(*unrolled(2000))


if __name__ == "__main__":
    main()
