"""The measured rows for a terminal, as Markdown and as data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from phantomgrad._report.terminal import plain
from phantomgrad.lab._compilers.probes import PROBES
from phantomgrad.lab._compilers.survey import SettingRow
from phantomgrad.lab._compilers.via_c import TERM, TERMS

_EXACT_SUM = TERMS * float(np.float32(TERM))
_STYLES = {"survives": "green", "cancelled": "red", "not available": "dim"}
_READ = "read, not run"


@dataclass(frozen=True)
class _Section:
    lead: str
    header: Sequence[str]
    cells: Sequence[Sequence[str]]


def for_terminal(rows: Sequence[SettingRow]) -> Group:
    parts: list[Text | Table] = []
    for section in _sections(rows):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=0)
        for title in section.header:
            table.add_column(title, overflow="fold")
        for cells in section.cells:
            table.add_row(*(Text(plain(cell), _STYLES.get(cell, "")) for cell in cells))
        parts += [Text(section.lead), table]
    return Group(*parts)


def as_markdown(rows: Sequence[SettingRow]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (plain(cell).replace("|", r"\|").replace("<", r"\<") for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return "\n".join(
        f"{section.lead}\n\n{line(section.header)}{'|---' * len(section.header)}|\n"
        + "".join(line(cells) for cells in section.cells)
        for section in _sections(rows)
    )


def as_data(rows: Sequence[SettingRow]) -> dict[str, Any]:
    return {
        "rows": [
            {
                **{k: v for k, v in asdict(row.setting).items() if k != "exponent"},
                "constant": row.setting.constant,
                **row.verdicts,
                "version": row.outcome and row.outcome.version,
                "method": row.outcome and row.outcome.method,
                "reason": row.reason,
            }
            for row in rows
        ],
        "long_sum": {
            "terms": TERMS,
            "exact": _EXACT_SUM,
            "rows": [
                {
                    "backend": row.setting.backend,
                    "options": row.setting.options,
                    "compensated": compensated,
                    "plain": uncompensated,
                    "relative_error": _error(compensated),
                }
                for row, compensated, uncompensated in _long_sums(rows)
            ],
        },
    }


def _sections(rows: Sequence[SettingRow]) -> list[_Section]:
    sections = [
        _Section(
            "What each back end does to code that depends on rounding:",
            ("back end", "dtype", "setting", *(probe.title for probe in PROBES)),
            [
                (row.setting.backend, row.setting.dtype, _label(row), *row.verdicts.values())
                for row in rows
            ],
        ),
        _Section("Versions, and why rows are not available:", ("back end", "note"), _notes(rows)),
        _Section(
            f"The cost: {TERMS:,} copies of {TERM} in float32 add up to {_EXACT_SUM:,.3f}.",
            ("back end", "setting", "Kahan's sum", "relative error", "plain sum"),
            [
                (
                    row.setting.backend,
                    row.setting.label,
                    f"{compensated:,.3f}",
                    f"{_error(compensated):.1e}",
                    f"{uncompensated:,.3f}",
                )
                for row, compensated, uncompensated in _long_sums(rows)
            ],
        ),
    ]
    return [section for section in sections if section.cells]


def _label(row: SettingRow) -> str:
    if row.outcome and row.outcome.method == "read":
        return f"{row.setting.label} ({_READ})".strip()
    return row.setting.label


def _notes(rows: Sequence[SettingRow]) -> list[tuple[str, str]]:
    backends: dict[str, dict[str, None]] = {}
    for row in rows:
        note = row.outcome.version if row.outcome else f"not available: {row.reason}"
        backends.setdefault(note, {})[row.setting.backend] = None
    return [(", ".join(names), note) for note, names in backends.items()]


def _long_sums(rows: Sequence[SettingRow]) -> list[tuple[SettingRow, float, float]]:
    return [(row, *row.outcome.long_sum) for row in rows if row.outcome and row.outcome.long_sum]


def _error(total: float) -> float:
    return abs(total - _EXACT_SUM) / _EXACT_SUM
