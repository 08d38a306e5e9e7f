"""`phantomgrad explain`."""

import click
from rich.console import Console
from rich.markdown import Markdown
from rich.table import Table

from phantomgrad import _explain
from phantomgrad._catalog import RULES


@click.command("explain")
@click.argument("rule", required=False)
@click.option("--markdown", is_flag=True, help="Print the full text as Markdown source.")
def command(rule: str | None, markdown: bool) -> None:
    """What a rule or a technique means, and what to do. Without RULE, list the rules."""
    if markdown:
        click.echo(_explain.section(rule) if rule else _explain.manual(), nl=False)
    elif rule:
        Console().print(Markdown(_explain.section(rule)))
    else:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        for name in RULES:
            table.add_row(name, Markdown(_explain.summary(name)))
        Console().print(table)
