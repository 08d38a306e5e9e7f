"""A run of Life as one picture: the weights at a few generations, over the two losses."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from phantomgrad import _files
from phantomgrad.lab import _figures
from phantomgrad.lab._training import Training, Transition

_PANELS = 6
_MARGIN = 5
"""Ordinary weights to show beside the board."""
_MOST_POINTS = 2_000
_TASK, _PHANTOM = "#00798c", "#d1495b"


class LifeFigure:
    """Follows a training of `generations` transitions, and draws it into `path`."""

    def __init__(self, training: Training, generations: int, path: Path) -> None:
        self._training, self._path, self._kind = training, path, _figures.format_of(path)
        self._shown = {round(generations * n / (_PANELS - 1)) for n in range(_PANELS)}
        self._every = generations // _MOST_POINTS + 1
        self._panels = [("step 0", self._weights())]
        self._losses: list[tuple[int, float, float]] = []

    def add(self, transition: Transition) -> None:
        if transition.number in self._shown:
            self._panels.append((f"step {transition.steps:,}", self._weights()))
        if transition.number % self._every == 0:
            self._losses.append((transition.steps, transition.task_loss, transition.aux_loss))

    def save(self) -> None:
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        grid = figure.add_gridspec(2, 1, height_ratios=(1, 1.1))
        above, below = (figure.add_subfigure(grid[row]) for row in range(2))
        place = "in a corner of" if self._training.is_direct else "decoded from"
        above.suptitle(f"The Game of Life {place} a layer's weights, moved only by the optimizer")
        for number, (title, weights) in enumerate(self._panels, 1):
            axes = above.add_subplot(1, len(self._panels), number, xticks=[], yticks=[])
            image = axes.imshow(weights.numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
            axes.set_title(title, fontsize=10)
        above.colorbar(image, ax=above.axes, label="weight", ticks=(-1, 0, 1), pad=0.015)

        steps, task, auxiliary = zip(*self._losses, strict=True)
        largest = self._training.largest_aux_loss
        axes = below.subplots()
        axes.plot(steps, task, color=_TASK, label="task loss: the network learns")
        label = f"auxiliary loss, whose gradient runs the game: at most {largest:.6f}"
        axes.plot(steps, auxiliary, color=_PHANTOM, linewidth=2.5, label=label)
        axes.set(xlabel="step", ylabel="logged loss", xlim=(0, steps[-1]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(ncols=2, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
        _files.write_atomically(self._path, _figures.encode(figure, self._kind))

    def _weights(self) -> Tensor:
        board = self._training.machine.state
        if not self._training.is_direct:
            return board.float()
        height, width = board.shape
        corner = self._training.model.hidden.weight[: height + _MARGIN, : width + _MARGIN]
        return corner.detach().to("cpu", copy=True)
