"""`phantomgrad lab mnist`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from phantomgrad import _files
from phantomgrad._cli import lab_options as options

if TYPE_CHECKING:
    from phantomgrad.lab._mnist.experiment import MnistRun

_CHECKPOINTS = ("base", "phantom", "baseline")
_LOG_LINES = 10


@dataclass(frozen=True)
class _MnistOptions:
    data: Path | None
    mirror: str | None
    steps: int | None
    pattern: str
    seed: int
    device: str
    audit: bool
    checkpoints: Path | None
    figure_path: Path
    json_path: Path | None


def _folder_option(name: str, text: str, *, exists: bool) -> options.Decorator:
    kind = click.Path(exists=exists, file_okay=False, path_type=Path)
    return click.option(name, type=kind, metavar="DIR", help=text)


@click.command("mnist")
@_folder_option("--data", "Read the IDX files here, and download nothing.", exists=True)
@click.option("--mirror", metavar="URL", help="Download the files from this address.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Steps of each run.  [default: 5 epochs]",
)
@click.option(
    "--pattern", default="glider", show_default=True, help="A pattern or file, as for `lab life`."
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    default=0,
    show_default=True,
    help="Fixes the first weights and the batches of both runs.",
)
@options.device_option
@options.audit_option
@_folder_option("--checkpoints", "Save base, phantom and baseline.safetensors here.", exists=False)
@options.file_option("figure", "Write the figure, as PNG, SVG or PDF.", default="mnist.png")
@options.json_option
def command(**given: Any) -> None:
    """Run Life inside a CNN that learns MNIST, beside a baseline.

    Without --data, MNIST is downloaded once, checked and cached.
    """
    from safetensors.torch import save

    from phantomgrad.lab import _figures
    from phantomgrad.lab._life import pattern, show
    from phantomgrad.lab._mnist import data, download, experiment, figure

    chosen = _MnistOptions(**given)
    start = pattern.load(chosen.pattern)
    rule, board = start.life_rule(), start.board(experiment.BOARD)
    kind = _figures.format_of(chosen.figure_path)
    mnist = data.load(chosen.data or download.fetch(chosen.mirror or download.MIRROR, _log))
    checkpoints = _checkpoint_paths(chosen.checkpoints)
    inputs = (Path(chosen.pattern), *mnist.files)
    options.check_outputs(chosen.figure_path, chosen.json_path, *checkpoints, inputs=inputs)

    train, test = mnist.train.to(chosen.device), mnist.test.to(chosen.device)
    steps = chosen.steps or experiment.full_length(train)
    phantom = experiment.PhantomRun(train, chosen.seed, rule, board)
    baseline = experiment.MnistRun(train, chosen.seed)
    _train(phantom, steps, "with Life")
    _train(baseline, steps, "baseline")

    accuracies = phantom.accuracy(test), baseline.accuracy(test)
    results = {
        "steps": steps,
        "parameters": sum(parameter.numel() for parameter in phantom.model.parameters()),
        "accuracy": accuracies[0],
        "baseline_accuracy": accuracies[1],
        "generations": phantom.referee.generations,
        "cell_errors": phantom.referee.cell_errors,
        "largest_aux_loss": max(map(abs, phantom.aux_losses)),
        "board": show.as_rows(phantom.machine.state),
    }
    click.echo(
        "Test accuracy after step {steps:,}: {accuracy:.2f}% with Life, "
        "{baseline_accuracy:.2f}% without.\n"
        "Generations: {generations:,}. Wrong cells: {cell_errors:,}. "
        "Largest auxiliary loss: {largest_aux_loss:.6f}.".format_map(results)
    )
    if chosen.audit:
        results |= options.audit_pair(phantom.loss, baseline.loss, phantom.model, baseline.model)
    options.write_json(chosen.json_path, results)
    _files.write_atomically(chosen.figure_path, figure.draw(phantom, baseline, accuracies, kind))
    click.echo(f"The figure is in {chosen.figure_path}.")
    models = (experiment.cnn(chosen.seed), phantom.model, baseline.model)
    for path, model in zip(checkpoints, models, strict=False):
        _files.write_atomically(path, save(model.state_dict()))
    options.require_no_wrong_cell(phantom.referee.cell_errors)


def _log(line: str) -> None:
    click.echo(line, err=True)


def _checkpoint_paths(folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    with _files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return [folder / f"{name}.safetensors" for name in _CHECKPOINTS]


def _train(run: "MnistRun", steps: int, name: str) -> None:
    """Train with a progress bar on standard error, or with a few lines where that is a file."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_interactive) as progress:
        task = progress.add_task(name, total=steps)
        for step in range(1, steps + 1):
            run.step()
            status = f"{name:9}  loss {run.task_losses[-1]:.4f}"
            progress.update(task, completed=step, description=status)
            if progress.disable and step * _LOG_LINES % steps < _LOG_LINES:
                _log(f"{status}  step {step:,} of {steps:,}")
