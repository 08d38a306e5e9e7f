"""`phantomgrad lab defences`: which defences notice a phantom term."""

import dataclasses
from pathlib import Path

import click

from phantomgrad._cli.lab_options import check_outputs, file_option, json_option, write_json
from phantomgrad._files import write_atomically


@click.command("defences")
@json_option
@file_option("markdown", "Write the table as Markdown.")
def command(json_path: Path | None, markdown_path: Path | None) -> None:
    """Try common defences on a run with Life in its weights.

    Each is also tried on the same run without Life, and on a control: the kind of threat that it
    was made for.
    """
    from rich.console import Console
    from rich.table import Table

    from phantomgrad.lab._defences import table

    check_outputs(json_path, markdown_path)
    measured = table.measure()
    grid = Table(*table.HEADER, caption=measured.caption(), show_lines=True)
    for row in measured.rows:
        grid.add_row(*row.cells())
    Console(markup=False).print(grid)
    write_json(json_path, dataclasses.asdict(measured))
    if markdown_path:
        write_atomically(markdown_path, measured.markdown())
