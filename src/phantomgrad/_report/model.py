"""`Report`, and the records that it is made of."""

from dataclasses import dataclass
from typing import Any

from phantomgrad._report.records import (
    LINKS,
    PLACEHOLDER,
    SEVERITIES,
    Affected,
    BlockValues,
    Finding,
    Frame,
    Located,
    Location,
    Results,
    Severity,
    Term,
    Timeline,
    Unchecked,
)

__all__ = [
    "LINKS",
    "PLACEHOLDER",
    "SEVERITIES",
    "Affected",
    "BlockValues",
    "Finding",
    "Frame",
    "Located",
    "Location",
    "Report",
    "Severity",
    "Term",
    "Timeline",
    "Unchecked",
]


@dataclass(frozen=True, kw_only=True)
class Report(Results):
    """The result of `audit`, `watch`, `phantomgrad run` or `phantomgrad diff`."""

    # Reporters load on use, since every watched process imports this module and few need them.

    def to_json(self) -> str:
        """The report as JSON, which `phantomgrad report` reads."""
        from phantomgrad._report import encode

        return encode.render(self)

    def to_html(self) -> str:
        """The report as one page that works offline."""
        from phantomgrad._report import html

        return html.render(self)

    def __str__(self) -> str:
        from phantomgrad._report import terminal

        return terminal.render(self)

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from phantomgrad._report import html

        return html.render_fragment(self)
