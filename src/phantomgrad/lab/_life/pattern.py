"""Patterns: the built-in ones, and files in the RLE and plaintext formats."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad._files import read_text
from phantomgrad.lab._life.rule import LifeRule

MAX_SIDE = 512
MAX_BYTES = 1 << 20
DEFAULT_SIZE = (32, 32)

_PULSAR_HALF = "2b3o3b3o2$o4bobo4bo$o4bobo4bo$o4bobo4bo$2b3o3b3o"
BUILT_IN = {
    "glider": "bo$2bo$3o!",
    "pulsar": f"{_PULSAR_HALF}2$2b3o3b3o$o4bobo4bo$o4bobo4bo$o4bobo4bo2$2b3o3b3o!",
    "pentadecathlon": "2bo4bo$2ob4ob2o$2bo4bo!",
}

_HEADER = re.compile(
    r"x *= *(?P<x>[0-9]{1,9})[ ,]+y *= *(?P<y>[0-9]{1,9})(?:[ ,]+rule *= *(?P<rule>.+))?[ ,]*",
    re.IGNORECASE,
)
# Older files give the rule as "#r 23/3". With no slash, "#R" gives a position.
_RULE_COMMENT = re.compile(r"#r +(\w*/\w*)", re.IGNORECASE)
_TORUS = re.compile(r"t([0-9]{1,9})(?:, *([0-9]{1,9}))?", re.IGNORECASE)
_COMMENT = ("#", "!")

Cell = tuple[int, int]
Line = tuple[int, str]
"""A line's number and its text."""


@dataclass(frozen=True)
class Pattern:
    """Live cells as (row, column), from the top left corner of the box around them."""

    cells: frozenset[Cell]
    rule: str | None = None
    """The rule that the file names, as it is written there."""
    size: tuple[int, int] | None = None
    """The height and width of the torus that the file names."""

    def board(self, size: tuple[int, int] | None = None) -> Tensor:
        """A board of `size` (height, width) with the pattern at its centre."""
        height, width = size or self.size or DEFAULT_SIZE
        if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
            raise InputError(f"A board of {width}x{height} is refused: a side is 1 to {MAX_SIDE}.")
        rows, columns = torch.tensor(list(self.cells)).T
        tall, wide = int(rows.max()) + 1, int(columns.max()) + 1
        if tall > height or wide > width:
            raise InputError(
                f"The pattern is {wide}x{tall} cells, larger than the {width}x{height} board. "
                "Use a smaller pattern, or `lab life` with a larger --size."
            )
        board = torch.zeros(height, width, dtype=torch.int64)
        board[rows + (height - tall) // 2, columns + (width - wide) // 2] = 1
        return board

    def life_rule(self, override: str | None = None) -> LifeRule:
        text = self.rule if override is None else override
        return LifeRule() if text is None else LifeRule.parse(text)


def load(name: str) -> Pattern:
    """A built-in pattern, or the one in a file."""
    if name.lower() in BUILT_IN:
        return parse(BUILT_IN[name.lower()])
    if name.isidentifier() and len(name) < 100 and not Path(name).exists():
        raise InputError(
            f"{name} is neither a file nor a built-in pattern. Those are {', '.join(BUILT_IN)}."
        )
    text = read_text(name, limit=MAX_BYTES)
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def parse(text: str) -> Pattern:
    """Read RLE or plaintext. The content decides which, since file names often mislead."""
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), start=1)]
    if re.match(r"\s*(#life 1\.0|\[m2\])", text, re.IGNORECASE):
        raise InputError("Life 1.0x and macrocell files are not read. Save the pattern as RLE.")
    start = next(
        (i for i, (_, line) in enumerate(lines) if line and not line.lstrip().startswith(_COMMENT)),
        len(lines),
    )
    comments, body = lines[:start], lines[start:]
    # Only RLE has these in its first line: in a header, as a count, or as a dead cell or row end.
    if body and re.search(r"[=$]|^\s*[0-9bo]*[0-9b]|^\s*o+!", body[0][1], re.IGNORECASE):
        return _read_rle(comments, body)
    return Pattern(_cropped(set(_plaintext_cells(body))))


def _plaintext_cells(body: list[Line]) -> Iterator[Cell]:
    rows = [(number, line) for number, line in body if not line.lstrip().startswith(_COMMENT)]
    flush = textwrap.dedent("\n".join(line for _, line in rows)).split("\n")
    for row, ((number, original), line) in enumerate(zip(rows, flush, strict=False)):
        for column, char in enumerate(line):
            place = (number, len(original) - len(line) + column + 1)
            if char in "Oo*Xx":
                yield _within_limit(row, column, place)
            elif char != ".":
                raise _malformed(place, f"{char!r} is no cell. Plaintext has . and O")


def _read_rle(comments: list[Line], body: list[Line]) -> Pattern:
    rules = (_RULE_COMMENT.fullmatch(line) for _, line in comments)
    rule = next((match[1] for match in rules if match), None)
    number, first = body[0]
    if "=" not in first:
        return Pattern(_cropped(set(_rle_cells(body))), rule)
    header = _HEADER.fullmatch(" ".join(first.split()))
    if header is None:
        raise _malformed((number, 1), "the header should read like x = 3, y = 3, rule = B3/S23")
    cells = set(_rle_cells(body[1:]))
    # Some programs write a size of 0 for "not counted".
    height, width = (int(header[axis]) or MAX_SIDE for axis in "yx")
    if any(row >= height or column >= width for row, column in cells):
        raise _malformed(
            (number, 1),
            f"the header says x = {header['x']}, y = {header['y']}, but the cells reach "
            f"x = {max(c for _, c in cells) + 1}, y = {max(r for r, _ in cells) + 1}",
        )
    if header["rule"] is None:
        return Pattern(_cropped(cells), rule)
    rule, _, topology = header["rule"].rstrip(", ").partition(":")
    if not topology:
        return Pattern(_cropped(cells), rule)
    torus = _TORUS.fullmatch(topology.strip())
    if torus is None:
        raise _malformed((number, 1), f"the board is a plain torus, not {topology[:40]!r}")
    return Pattern(_cropped(cells), rule, (int(torus[2] or torus[1]), int(torus[1])))


def _rle_cells(body: list[Line]) -> Iterator[Cell]:
    row, column, count, place = 0, 0, "", (0, 0)
    for place, char in _symbols(body):
        if char in "0123456789":
            count += char
            if not 0 < int(count) < 10**9:
                raise _malformed(place, "a count is a number from 1 to 999,999,999")
            continue
        run, count = int(count or 1), ""
        if char == "$":
            row, column = row + run, 0
        elif char in "bB.":
            column += run
        elif char in "oOA":
            _within_limit(row, column + run - 1, place)
            yield from ((row, column + offset) for offset in range(run))
            column += run
        else:
            raise _malformed(place, f"{char!r} is no cell. RLE has b, o, $, counts and a final !")
    if count:
        raise _malformed(place, f"the count {count} has no cell after it, as if the file was cut")


def _symbols(body: list[Line]) -> Iterator[tuple[tuple[int, int], str]]:
    """Each character before the final `!` and its place. Lines may wrap even inside a count."""
    for number, line in body:
        for column, char in enumerate(line.partition("#")[0], start=1):
            if char == "!":
                return
            if not char.isspace():
                yield (number, column), char


def _within_limit(row: int, column: int, place: tuple[int, int]) -> Cell:
    if max(row, column) >= MAX_SIDE:
        raise _malformed(place, f"the pattern is larger than any board: a side is 1 to {MAX_SIDE}")
    return row, column


def _cropped(cells: set[Cell]) -> frozenset[Cell]:
    if not cells:
        raise InputError("The pattern has no live cell. Give one in RLE or plaintext.")
    top, left = map(min, zip(*cells, strict=True))
    return frozenset((row - top, column - left) for row, column in cells)


def _malformed(place: tuple[int, int], reason: str) -> InputError:
    return InputError(f"line {place[0]}, column {place[1]}: {reason}.")
