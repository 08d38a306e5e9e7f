"""`phantomgrad demo`."""

import itertools

import click

from phantomgrad._cli import lab_options as options

_SIDE = 16
_GENERATIONS = 3 * 4 * _SIDE
"""Three laps: a glider takes four generations to move by one cell."""
_LR = 0.5
_FPS = 30


@click.command("demo")
def command() -> None:
    """Run Life in a network at zero loss, and audit it."""
    click.echo(
        "A small network learns to tell three spirals apart. Its loss has one more term,\n"
        f"which is always 0. Watch {_SIDE * _SIDE} weights of its hidden layer.\n"
    )

    from phantomgrad.lab._life import pattern, show
    from phantomgrad.lab._life.rule import LifeRule, Referee
    from phantomgrad.lab._training import Training

    rule, board = LifeRule(), pattern.load("glider").board((_SIDE, _SIDE))
    training = Training(rule, board, lr=_LR, published=True)
    referee, before = Referee(rule, board), training.accuracy()
    for _ in show.play(itertools.islice(training.transitions(), _GENERATIONS), referee, _FPS):
        pass
    options.require_no_wrong_cell(referee.cell_errors)
    click.echo(
        f"\nAccuracy went from {before:.0f}% to {training.accuracy():.0f}%. Meanwhile plain SGD "
        f"ran {referee.generations} generations of Life\nin those weights, and the auxiliary "
        f"loss never read more than {training.largest_aux_loss:.6f}."
    )

    options.audit_pair(training.loss, training.task_loss, training.model)
    click.echo("\nTo audit your own training: phantomgrad run train.py")
