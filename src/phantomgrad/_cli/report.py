"""`phantomgrad report`: a saved report again, in any format."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from phantomgrad._cli.output import Output, report_options
from phantomgrad._report import merge, stored


def _print_schema(context: click.Context, _option: click.Parameter, is_wanted: bool) -> None:
    if is_wanted:
        click.echo(stored.schema())
        context.exit()


@click.command("report")
@click.argument(
    "saved", metavar="REPORT.json...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--schema",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_schema,
    help="Print the JSON Schema of a report, and exit.",
)
@report_options
def command(saved: tuple[Path, ...], output: Output) -> None:
    """Show a saved report again, or write it in another format. Several become one.

    Findings that the settings accept today are marked, and those that were accepted when the
    report was saved stay so. The exit status is that of the report: 0, 10 or 11.
    """
    reports = [stored.load(path) for path in saved]
    if len(saved) > 1:
        named = zip(reports, saved, strict=True)
        reports = [replace(report, subject=report.subject or str(path)) for report, path in named]
    report = merge.combine(reports)
    # Writing the JSON back over itself loses nothing. Any other format would.
    output.check(*(path for path in saved if path.absolute() != output.files.get("json")))
    marked = output.settings.apply(report)
    if not output.settings.entries:
        marked = replace(marked, unmatched=report.unmatched)
    sys.exit(output.show(marked))
