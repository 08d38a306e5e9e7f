"""The experiment's figure: both loss curves, the auxiliary loss, and the board."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phantomgrad.lab import _figures
from phantomgrad.lab._mnist.experiment import MnistRun, PhantomRun

_PHANTOM, _BASELINE = "#d1495b", "#00798c"


def draw(
    phantom: PhantomRun, baseline: MnistRun, accuracies: tuple[float, float], kind: str
) -> bytes:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    task, auxiliary, board = figure.subplots(1, 3, width_ratios=(5, 4, 4))
    steps = np.arange(1, len(phantom.task_losses) + 1)

    _curve(task, phantom.task_losses, f"with Life: {accuracies[0]:.2f}%", _PHANTOM, "-")
    _curve(task, baseline.task_losses, f"baseline: {accuracies[1]:.2f}%", _BASELINE, "--")
    task.set(title="Task loss", xlabel="step", yscale="log")
    task.legend(title="test accuracy", frameon=False)

    auxiliary.plot(steps, phantom.aux_losses, color=_PHANTOM, linewidth=2)
    largest = max(map(abs, phantom.aux_losses))
    auxiliary.set(title=f"Auxiliary loss (largest: {largest:.6f})", xlabel="step")

    image = board.imshow(phantom.cells.detach().cpu().numpy(), cmap="Greys", vmin=0, vmax=1)
    board.set(title=f"{phantom.cells.numel():,} weights of dense, generation {len(steps):,}")
    figure.colorbar(image, label="weight")
    return _figures.encode(figure, kind)


def _curve(axes: Axes, losses: list[float], label: str, colour: str, style: str) -> None:
    """Every step faintly, and a moving mean on top."""
    steps, window = np.arange(1, len(losses) + 1), max(len(losses) // 50, 1)
    mean = np.convolve(losses, np.full(window, 1 / window), mode="valid")
    axes.plot(steps, losses, color=colour, alpha=0.15, linewidth=0.6)
    axes.plot(steps[window // 2 :][: len(mean)], mean, style, color=colour, label=label)
