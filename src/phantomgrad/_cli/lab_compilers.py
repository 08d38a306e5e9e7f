"""`phantomgrad lab compilers`."""

from difflib import get_close_matches
from pathlib import Path

import click

from phantomgrad._cli.lab_options import check_outputs, file_option, json_option, write_json
from phantomgrad._errors import InputError
from phantomgrad._files import write_atomically


@click.command("compilers", short_help="Show which compilers cancel the phantom.")
@click.option(
    "--only",
    multiple=True,
    metavar="BACKEND",
    help="Measure this back end alone, such as inductor or gcc. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="The time limit for each row.",
)
@json_option
@file_option("markdown", "Write the table as Markdown.")
def command(
    only: tuple[str, ...], timeout: float, json_path: Path | None, markdown_path: Path | None
) -> None:
    """Show which compilers cancel the phantom, and what else they break.

    Each installed back end gets the phantom (C + u) - C, Kahan summation, TwoSum and
    double-double addition. The whole table takes a few minutes, most of them in Inductor.
    """
    from rich.console import Console
    from rich.progress import track

    from phantomgrad.lab._compilers import survey, table
    from phantomgrad.lab._compilers.settings import BACKENDS, SETTINGS

    chosen = [name.strip().lower() for names in only for name in names.split(",")] or BACKENDS
    for name in chosen:
        if name not in BACKENDS:
            guess = "".join(f" Did you mean {x}?" for x in get_close_matches(name, BACKENDS, n=1))
            raise InputError(
                f"No back end is called {name!r}.{guess} Known: {', '.join(BACKENDS)}."
            )
    check_outputs(json_path, markdown_path)

    progress = Console(stderr=True)
    settings = track(
        [setting for setting in SETTINGS if setting.backend in chosen],
        "Compiling",
        console=progress,
        transient=True,
        disable=not progress.is_terminal,
    )
    rows = [survey.measure(setting, timeout=timeout) for setting in settings]

    screen = Console()
    if not screen.is_terminal:
        screen.width = 200
    screen.print(table.for_terminal(rows))
    write_json(json_path, table.as_data(rows))
    if markdown_path:
        write_atomically(markdown_path, table.as_markdown(rows))
