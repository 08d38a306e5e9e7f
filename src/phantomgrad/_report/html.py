"""A report as HTML that needs no network and runs no script."""

import functools

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from phantomgrad._report import charts, source, terms, wording
from phantomgrad._report.records import LINKS, Results


def render(report: Results) -> str:
    """The report as a whole page."""
    return _environment().get_template("page.html").render(report=report)


def render_fragment(report: Results) -> str:
    """The report for a notebook's cell. Its styles touch nothing outside it."""
    return _environment().get_template("report.html").render(report=report)


def _as_text(value: object) -> object:
    return (
        source.plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        LINKS=LINKS, charts=charts, source=source, terms=terms, wording=wording
    )
    return environment
