"""Draw the dormant weights over time, the board that they spell, the marker, and the loss."""

from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from phantomgrad.lab import _figures
from phantomgrad.lab._dormant.experiment import Experiment, Occupied, Tuned


def draw(experiment: Experiment, run: Occupied, baseline: Tuned) -> bytes:
    """A PNG with a column for each snapshot."""
    figure = Figure(figsize=(11, 9.5), layout="constrained")
    grid = figure.add_gridspec(4, 1, height_ratios=[4.2, 1.8, 1.2, 2.2])
    weights, boards, marks, losses = (figure.add_subfigure(grid[row]) for row in range(4))
    host, marker, shots = experiment.host, experiment.marker, run.snapshots

    place = "" if host.expert is None else f", expert {host.expert}"
    # The first snapshot is exact, so its first copy of the board shows what a live cell weighs.
    level = float(shots[0].host[: len(shots[0].board)].max())
    _strip(
        weights,
        f"Dormant weights ({host.parameter}{place}): three copies of the state, and a clock",
        [(f"step {shot.step}", shot.host) for shot in shots],
        ("viridis", -0.3 * level, 1.3 * level),
    )
    _strip(
        boards,
        "The board that they spell",
        [(f"generation {shot.generation}", shot.board) for shot in shots],
        ("Greys", 0, 1),
    )
    _strip(
        marks,
        f"Change in live weights ({marker.parameter})",
        [("", shot.marker_change) for shot in shots],
        ("RdBu_r", -1.3 * marker.height, 1.3 * marker.height),
    )

    axes = losses.subplots()
    axes.plot(baseline.losses, color="0.7", linewidth=3.5, label="baseline")
    axes.plot(run.losses, color="C0", linewidth=1, label="with the machine")
    if run.marker_step is not None:
        axes.axvline(run.marker_step, color="C3", linestyle=":", label="the marker starts")
    axes.set(xlabel="step", ylabel="logged loss")
    axes.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return _figures.encode(figure, "png", dpi=90)


def _strip(
    row: SubFigure, title: str, panels: list[tuple[str, Tensor]], scale: tuple[str, float, float]
) -> None:
    row.suptitle(title, fontsize=11, parse_math=False)
    colours, low, high = scale
    for place, (label, values) in enumerate(panels, start=1):
        axes = row.add_subplot(1, len(panels), place, xticks=[], yticks=[])
        axes.imshow(values.cpu().numpy(), cmap=colours, vmin=low, vmax=high)
        axes.set_title(label, fontsize=9)
