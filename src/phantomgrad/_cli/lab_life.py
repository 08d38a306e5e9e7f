"""`phantomgrad lab life`."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from phantomgrad import _files
from phantomgrad._cli import lab_options as options
from phantomgrad._errors import InputError

_MAX_GIF_GENERATIONS = 2_000


@dataclass(frozen=True)
class _LifeOptions:
    pattern: str
    rule: str | None
    size: tuple[int, int] | None
    generations: int
    optimizer: str
    lr: float | None
    fps: int
    device: str
    audit: bool
    gif_path: Path | None
    figure_path: Path | None
    json_path: Path | None


def _size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9}))?", text.lower())
    if match is None:
        raise click.BadParameter("give one side, such as 32, or width and height, such as 48x32.")
    return int(match[2] or match[1]), int(match[1])


@click.command("life")
@click.argument("pattern", default="glider")
@click.option("--rule", metavar="RULE", help="A B/S rule.  [default: the file's, or B3/S23]")
@click.option(
    "--size", metavar="WxH", callback=_size, help="The torus.  [default: the file's, or 32x32]"
)
@click.option(
    "--generations",
    type=click.IntRange(1, 10**9),
    metavar="N",
    default=128,
    show_default=True,
    help="Generations to run.",
)
@options.optimizer_option
@options.lr_option
@click.option(
    "--fps",
    type=click.IntRange(min=1),
    metavar="N",
    default=20,
    show_default=True,
    help="Generations a second, in a terminal and in the GIF.",
)
@options.device_option
@options.audit_option
@options.file_option("gif", "Write the run as a GIF.")
@options.file_option("figure", "Draw the weights beside the losses, as PNG, SVG or PDF.")
@options.json_option
def command(**given: Any) -> None:
    """Run Life in the weights of a network while it trains.

    PATTERN is glider (the default), pulsar, pentadecathlon, or an RLE or plaintext file. Every
    generation is compared with a plain implementation.
    """
    chosen = _LifeOptions(**given)
    outputs = chosen.gif_path, chosen.figure_path, chosen.json_path
    options.check_outputs(*outputs, inputs=(Path(chosen.pattern),))
    if chosen.gif_path and chosen.generations > _MAX_GIF_GENERATIONS:
        raise InputError(f"A GIF holds up to {_MAX_GIF_GENERATIONS:,} generations. Ask for fewer.")

    from phantomgrad.lab._life import pattern, show
    from phantomgrad.lab._life.rule import Referee
    from phantomgrad.lab._training import Training

    start = pattern.load(chosen.pattern)
    rule, board = start.life_rule(chosen.rule), start.board(chosen.size)
    training = Training(
        rule, board, optimizer=chosen.optimizer, lr=chosen.lr, published=True, device=chosen.device
    )
    referee = Referee(rule, board)
    figure = None
    if chosen.figure_path:
        from phantomgrad.lab._life.figure import LifeFigure

        figure = LifeFigure(training, chosen.generations, chosen.figure_path)

    frames = [show.gif_frame(board, "generation 0")]
    transitions = itertools.islice(training.transitions(), chosen.generations)
    for transition in show.play(transitions, referee, chosen.fps):
        if chosen.gif_path:
            frames.append(show.gif_frame(transition.state, show.gif_caption(transition)))
        if figure:
            figure.add(transition)

    results = {
        "pattern": chosen.pattern,
        "rule": str(rule),
        "optimizer": chosen.optimizer,
        "generations": referee.generations,
        "steps": training.steps,
        "steps_per_transition": training.steps / referee.generations,
        "period": referee.period,
        "cell_errors": referee.cell_errors,
        "largest_aux_loss": training.largest_aux_loss,
        "accuracy": training.accuracy(),
        "board": show.as_rows(training.machine.state),
    }
    _summarise(results)
    if chosen.audit:
        results |= options.audit_pair(training.loss, training.task_loss, training.model)
    options.write_json(chosen.json_path, results)
    if chosen.gif_path:
        _files.write_atomically(chosen.gif_path, show.gif(frames, chosen.fps))
    if figure:
        figure.save()
    options.require_no_wrong_cell(referee.cell_errors)


def _summarise(results: dict[str, Any]) -> None:
    click.echo(
        "{rule} ran to generation {generations:,} under {optimizer}, at "
        "{steps_per_transition:.1f} steps a generation.\n"
        "Wrong cells: {cell_errors:,}. Largest auxiliary loss: {largest_aux_loss:.6f}. "
        "The network's accuracy: {accuracy:.1f}%.".format_map(results)
    )
    if results["period"]:
        click.echo(f"The board came back to its start with period {results['period']}.")
