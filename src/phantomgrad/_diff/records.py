"""Training data as people keep it: plain text, JSON Lines, CSV, Parquet and Arrow."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._report import wording

SIZE_LIMIT = 1 << 30
_USUAL_COLUMNS = ("text", "messages", "conversations")
"""Those that trainers take when they are not told which."""
_SAMPLE = 1000
_MOST_TITLE_LINES = 10
_NUMBER = re.compile(r"[-+\d\s.,eE%]*")

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Texts:
    """The training examples in one file: each a string, or a list of chat messages."""

    values: Iterable[object]
    has_returns: bool = False
    """Whether lines ended in CR LF, which reading has turned into LF."""
    scope: tuple[str, ...] = ()


def texts(path: Path, columns: Sequence[str] = ()) -> Texts:
    """The examples in `columns` of a table or, with none given, in its one column of text."""
    records = read(path)
    if records is None:
        if path.suffix.lower() in (".bin", ".npy"):
            raise InputError(f"{path} is not text. If it holds token ids, give it as --token-ids.")
        text = _files.read_text(path, limit=SIZE_LIMIT)
        if not text.strip():
            raise _empty(path)
        return Texts([text], _has_returns(path))

    sample = list(itertools.islice(records, _SAMPLE))
    if not sample:
        raise _empty(path)
    wordy = list(dict.fromkeys(k for row in sample for k, value in row.items() if _is_text(value)))
    chosen = _choose(path, columns, wordy, {key for row in sample for key in row})
    scope = f"The text of {path} was taken from {', '.join(map(repr, chosen))}"
    if others := [repr(name) for name in wordy if name not in chosen]:
        scope += f", and not from {wording.some(others, 8)}: --column chooses"
    values = _values(path, itertools.chain(sample, records), chosen)
    return Texts(
        values, path.suffix.lower() in (".csv", ".tsv") and _has_returns(path), (f"{scope}.",)
    )


def read(path: Path) -> Iterator[Record] | None:
    """The rows of a table, or None if the file's name is not that of a table."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json_records(path)
        case ".csv" | ".tsv":
            return _csv_records(path)
        case ".parquet" | ".arrow":
            return _arrow_records(path)
        case ".gz" | ".zst" | ".bz2" | ".xz" | ".zip":
            raise InputError(f"{path} is compressed. Unpack it first.")
        case ".xlsx" | ".xls" | ".ods":
            raise InputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    return None


def strings(value: object) -> Iterator[str]:
    """Every string in a value, however it is nested."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text):
                # JSON can hold half of a surrogate pair, which no tokenizer takes.
                yield text.encode(errors="replace").decode()
            case dict(mapping):
                waiting += mapping.values()
            case list(items):
                waiting += items


def _has_returns(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with _files.reading(path), path.open("rb") as file:
        return b"\r" in file.read(1 << 20)


def _is_text(value: object) -> bool:
    return not all(map(_NUMBER.fullmatch, strings(value)))


def _choose(path: Path, named: Sequence[str], wordy: list[str], known: set[str]) -> list[str]:
    listed = wording.some([repr(name) for name in wordy], 8)
    if absent := [name for name in named if name not in known]:
        raise InputError(f"{path} has no column {absent[0]!r}. Give --column one of: {listed}.")
    usual = [name for name in wordy if name.lower() in _USUAL_COLUMNS]
    if named or len(usual or wordy) == 1:
        return list(named) or usual or wordy
    if not wordy:
        raise InputError(f"{path} has no column of text. If it holds ids, give it as --token-ids.")
    raise InputError(
        f"{path} has text in several columns ({listed}), so it is ambiguous which were trained "
        "on. Give --column for each one that was."
    )


def _values(path: Path, records: Iterable[Record], columns: Sequence[str]) -> Iterator[object]:
    for number, record in enumerate(records, 1):
        if not any(name in record for name in columns) and _is_text(dict(record)):
            raise InputError(
                f"{path}: record {number} has no {columns[0]!r}, but {', '.join(record)}. Give "
                "--column for each column that was trained on."
            )
        yield from (record[name] for name in columns if name in record)


def _empty(path: Path) -> InputError:
    return InputError(f"{path} is empty. Give the text that the model was trained on.")


def _json_records(path: Path) -> Iterator[Record]:
    """JSON values one after another, or in one list. A bare string or chat counts as "text"."""
    text = _files.read_text(path, limit=SIZE_LIMIT)
    decoder, position = json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON or JSON Lines: {error}.") from None
        is_list = isinstance(value, list) and not any(_is_message(item) for item in value[:1])
        for item in value if is_list else [value]:
            yield item if isinstance(item, dict) else {"text": item}


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"role", "content"}


def _csv_records(path: Path) -> Iterator[Record]:
    lines = list(io.StringIO(_files.read_text(path, limit=SIZE_LIMIT)))
    start = _header_line(lines[:_MOST_TITLE_LINES])
    separator = _separator("".join(lines[start : start + 1]))
    csv.field_size_limit(SIZE_LIMIT)
    # Tab-separated text often has quotes that were never meant as quoting.
    reader = csv.reader(lines[start:], delimiter=separator, strict=separator != "\t")
    try:
        header = enumerate(next(reader, []), 1)
        names = [name.strip() or f"column {number}" for number, name in header]
        if len(set(names)) < len(names):
            raise InputError(f"{path} has two columns of one name. Rename one of them.")
        if len(names) == 1 and names[0].lower() not in _USUAL_COLUMNS:
            yield {names[0]: names[0]}  # With one column there may be no header.
        for row in filter(any, reader):
            row = [separator.join(row)] if len(names) == 1 else row
            if any(row[len(names) :]):
                raise InputError(
                    f"{path}, line {start + reader.line_num}: there are {len(row)} fields, and "
                    f"the header has {len(names)}. The first line must name the columns, and a "
                    "field that holds the separator must be in quotes."
                )
            yield dict(zip(names, row, strict=False))
    except csv.Error as error:
        line = start + reader.line_num
        raise InputError(f"{path}, line {line}: not valid CSV ({error}).") from None


def _separator(header: str) -> str:
    """Text is full of commas and semicolons, so only the header can tell which one separates."""
    return max(",;\t|", key=header.count)


def _header_line(lines: list[str]) -> int:
    """The first line with anything on it, or a fuller one below a title that names `text`."""
    cells = [
        [cell.strip('" \n').lower() for cell in line.split(_separator(line))] for line in lines
    ]
    filled = [0 if row[0] == "sep=" else sum(map(bool, row)) for row in cells]
    for number, row in enumerate(cells):
        if "text" in row and filled[number] > max(filled[:number], default=0):
            return number
    return next((number for number, count in enumerate(filled) if count), 0)


def _arrow_records(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"To read {path}, run `pip install pyarrow`.") from None
    try:
        with _files.reading(path), path.open("rb") as file:
            if path.suffix.lower() == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(_SAMPLE)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None
