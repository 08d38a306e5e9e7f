"""`phantomgrad accept`: make today's findings the baseline, so that only new ones fail."""

import sys
from pathlib import Path

import click

from phantomgrad import _settings
from phantomgrad._cli.output import FINDINGS
from phantomgrad._errors import InputError
from phantomgrad._report import source, stored, wording
from phantomgrad._report.model import Finding, Report, Unchecked
from phantomgrad._settings import edit


@click.command("accept")
@click.argument(
    "saved", metavar="REPORT.json...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option("--reason", required=True, metavar="TEXT", help="Why these are intended.")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write here, not in the nearest pyproject.toml.",
)
def command(saved: tuple[Path, ...], reason: str, config: Path | None) -> None:
    """Accept a report's open findings and unchecked items, so that only new ones fail.

    Each gets the narrowest entry that matches it, in the nearest pyproject.toml. The rest of that
    file stays as it is. The exit status is 10 if a finding could not be accepted.
    """
    if not reason.strip() or wording.is_placeholder(reason):
        raise InputError("--reason should say why these are intended, for whoever reads it later.")
    if config and not config.exists():
        settings = _settings.Settings(root=config.absolute().parent, path=config)
    else:
        settings = _settings.load(config)
    entries: dict[_settings.AcceptEntry, str] = {}
    is_left = False
    for report in map(stored.load, saved):
        for item in _open_items(report, settings):
            if entry := _settings.AcceptEntry.narrowest(
                item, settings.roots(report), reason.strip()
            ):
                entries.setdefault(entry, wording.title(item))
            else:
                is_left = True
                click.echo(f"cannot accept {wording.title(item)}: it has no line and no parameter")
    if entries:
        path = settings.path or Path("pyproject.toml")
        edit.add(path, list(entries))
        click.echo("\n".join(f"accepted {title}" for title in entries.values()))
        name = source.plain(source.short_path(str(path)))
        noun = "entry" if len(entries) == 1 else "entries"
        click.echo(f"Added {len(entries):,} {noun} to {name}.")
    elif not is_left:
        click.echo("Nothing to accept: no finding or unchecked item is open.")
    sys.exit(FINDINGS if is_left else 0)


def _open_items(report: Report, settings: _settings.Settings) -> list[Finding | Unchecked]:
    if report.is_empty and not report.findings:
        raise InputError(
            "Nothing was audited in this report, and no entry can excuse that. "
            "Run at least one training step."
        )
    report = settings.apply(report)
    findings = [f for f in report.findings if f.severity != "note" or settings.fail_on == "note"]
    items: list[Finding | Unchecked] = [*findings, *report.unchecked]
    return [item for item in items if item.accepted is None]
