"""What the phantom term adds to one training step of the MNIST CNN.

The two sides take turns on one thread and are timed in CPU time. Each round gives one ratio, and a
second baseline shows how far such ratios stray when nothing differs.
"""

import random
import statistics
import time

import torch

from phantomgrad.lab._life import pattern
from phantomgrad.lab._life.rule import LifeRule
from phantomgrad.lab._mnist.data import Split
from phantomgrad.lab._mnist.experiment import BATCH, BOARD, MnistRun, PhantomRun

WARM_UP, ROUNDS = 5, 400


def seconds(run):
    start = time.process_time()
    # The plain step, without the experiment's check of each generation.
    MnistRun.step(run)
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = torch.randint(256, (8 * BATCH, 28, 28), dtype=torch.uint8)
    train = Split(images, torch.randint(10, (len(images),)))
    runs = {
        "baseline": MnistRun(train, 0),
        "second baseline": MnistRun(train, 0),
        "with Life": PhantomRun(train, 0, LifeRule(), pattern.load("glider").board(BOARD)),
    }
    times = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(WARM_UP + ROUNDS):
        for name in order.sample(list(runs), len(runs)):
            times[name].append(seconds(runs[name]))

    print(f"{'MNIST CNN, batch 128':22}{'ms a step':>10}{'ratio':>8}  95% interval")
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["baseline"], strict=True)][WARM_UP:]
        # The median's confidence interval, from order statistics.
        ratios.sort()
        low, middle, high = (ratios[ROUNDS // 2 + k * round(ROUNDS**0.5)] for k in (-1, 0, 1))
        step = 1000 * statistics.median(own[WARM_UP:])
        print(f"{name:22}{step:10.1f}{middle:8.3f}  {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
