"""The `phantomgrad` command. Commands import torch only once they run."""

import click

from phantomgrad._cli.group import Commands


@click.group(
    cls=Commands,
    modules={
        "accept": "accept",
        "demo": "demo",
        "diff": "diff",
        "explain": "explain",
        "lab": "lab",
        "report": "report",
        "run": "run",
    },
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="phantomgrad")
def main() -> None:
    """Check that the update your optimizer applies is the derivative of the loss you log."""
