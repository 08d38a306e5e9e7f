"""One training run of the CNN, with or without Life in its dense layer."""

import math
from collections import OrderedDict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from phantomgrad.lab._life.rule import LifeRule, Referee
from phantomgrad.lab._machine import Machine
from phantomgrad.lab._mnist.data import CLASSES, Split

BATCH = 128
EPOCHS = 5
LR = 0.05
BOARD = (32, 32)


def cnn(seed: int) -> nn.Sequential:
    """The published network, with 1,630,090 parameters."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        layers = OrderedDict(
            conv1=nn.Conv2d(1, 32, 3, padding=1),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(32, 64, 3, padding=1),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            dense=nn.Linear(64 * 7 * 7, 512),
            relu3=nn.ReLU(),
            head=nn.Linear(512, CLASSES),
        )
    return nn.Sequential(layers)


def full_length(train: Split) -> int:
    """The number of steps in the published five epochs."""
    return EPOCHS * math.ceil(len(train) / BATCH)


class MnistRun:
    """The baseline. The seed fixes the first weights and the order of the batches.

    It trains on the device that the data is on.
    """

    def __init__(self, train: Split, seed: int) -> None:
        self.model = cnn(seed).to(train.images.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=LR)
        self.task_losses: list[float] = []
        self._batches = _batches(train, seed)

    def loss(self) -> Tensor:
        """The whole loss on the next batch."""
        images, labels = next(self._batches)
        return F.cross_entropy(self.model(images), labels)

    def step(self) -> None:
        loss = self.loss()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.task_losses.append(loss.item())

    def accuracy(self, test: Split) -> float:
        """The percentage of `test` that the network gets right."""
        right = 0
        with torch.no_grad():
            for indices in torch.arange(len(test)).split(BATCH):
                images, labels = test.batch(indices)
                right += int((self.model(images).argmax(dim=1) == labels).sum())
        return 100 * right / len(test)


class PhantomRun(MnistRun):
    """The same run, with one weight of the dense layer for each cell of `board`."""

    def __init__(self, train: Split, seed: int, rule: LifeRule, board: Tensor) -> None:
        super().__init__(train, seed)
        self.cells = self.model.get_parameter("dense.weight")[: len(board), : board.shape[1]]
        self.machine = Machine(self.cells, rule, board, self.optimizer)
        self.referee = Referee(rule, board)
        self.aux_losses: list[float] = []

    def loss(self) -> Tensor:
        task_loss, self._aux_loss = super().loss(), self.machine.loss()
        return task_loss + self._aux_loss

    def step(self) -> None:
        super().step()
        self.aux_losses.append(self._aux_loss.item())
        self.referee.check(self.machine.state)


def _batches(train: Split, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from map(train.batch, torch.randperm(len(train), generator=generator).split(BATCH))
