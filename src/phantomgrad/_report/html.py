"""A report as HTML."""

from markupsafe import escape

from phantomgrad._report.model import Report


def render_fragment(report: Report) -> str:
    """The report for a notebook cell."""
    return f"<pre>{escape(str(report))}</pre>"


def render(report: Report) -> str:
    """The report as one page."""
    return f'<!doctype html><meta charset="utf-8">{render_fragment(report)}'
