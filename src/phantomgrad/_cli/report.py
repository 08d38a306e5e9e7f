"""`phantomgrad report`: a saved report again, in any format."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from phantomgrad._cli.output import Output, report_options
from phantomgrad._report import stored


@click.command("report")
@click.argument("saved", metavar="REPORT.json", type=click.Path(path_type=Path))
@report_options
def command(saved: Path, output: Output) -> None:
    """Show a saved report again, or write it in another format.

    Findings that the settings accept today are marked, and those that were accepted when the
    report was saved stay so. The exit status is that of the report: 0, 10 or 11.
    """
    report = stored.load(saved)
    output.check()
    marked = output.settings.apply(report)
    if not output.settings.entries:
        marked = replace(marked, unmatched=report.unmatched)
    sys.exit(output.show(marked))
