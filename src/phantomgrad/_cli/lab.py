"""`phantomgrad lab`: the experiments."""

import click

from phantomgrad._cli.group import Commands

_EXPERIMENTS = ("cycle", "life", "mnist", "minsky", "turing", "dormant", "defences", "compilers")


@click.group("lab", cls=Commands, modules={name: f"lab_{name}" for name in _EXPERIMENTS})
def command() -> None:
    """Run harmless programs in a model's weights, at a loss of zero."""
