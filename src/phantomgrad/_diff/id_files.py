"""Files of token ids."""

import re
from pathlib import Path

import numpy as np

from phantomgrad import _files
from phantomgrad._diff import records
from phantomgrad._diff.boxes import Array
from phantomgrad._errors import InputError

_CHUNK = 1 << 20
_LLM_C_MARKS = (20240520, 20240801)
_LLM_C_HEADER = 1024


def read(path: Path) -> set[int]:
    """The distinct ids in a file. Its suffix tells the format."""
    match path.suffix.lower():
        case ".npy":
            ids = _distinct(_npy(path))
        case ".bin":
            ids = _distinct(_bin(path))
        case ".parquet" | ".arrow":
            ids = _column_ids(path)
        case _:
            ids = _text_ids(path)
    # Labels mark what to ignore with -100, which is no row.
    ids = {number for number in ids if number >= 0}
    if not ids:
        raise InputError(f"{path} holds no token ids.")
    return ids


def _distinct(array: Array) -> set[int]:
    ids: set[int] = set()
    for start in range(0, array.size, _CHUNK):
        ids.update(np.unique(array[start : start + _CHUNK]).tolist())
    return ids


def _npy(path: Path) -> Array:
    try:
        with _files.reading(path):
            array: Array = np.lib.format.open_memmap(path, mode="r").ravel(order="K")
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of token ids: {error}.") from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype} values, but token ids are integers.")
    return array


def _bin(path: Path) -> Array:
    """Bare integers, as nanoGPT writes them, or with the header that llm.c adds."""
    with _files.reading(path):
        data: Array = np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
    if int.from_bytes(data[:4].tobytes(), "little") in _LLM_C_MARKS:
        data = data[_LLM_C_HEADER:]
    if data.size % 2:
        raise InputError(f"{path} has an odd number of bytes, so it is not 16- or 32-bit ids.")
    # The file does not say how wide an id is. Read too wide, two ids make one of over a million,
    # unless the vocabulary is tiny, and then reading too narrow only adds the id 0.
    narrow = data.view("<u2")
    for wide in (data.view(f"<u{size}") for size in (8, 4) if data.size % size == 0):
        if narrow[:_CHUNK].max(initial=0) >= 16 and wide[:_CHUNK].max() < 1 << 20:
            return wide
    return narrow


def _column_ids(path: Path) -> set[int]:
    ids: set[int] = set()
    for record in records.read(path) or ():
        if "input_ids" not in record:
            raise InputError(f'{path} has no column "input_ids". For text, use --text.')
        values = np.asarray(record["input_ids"] or [])
        if values.size and values.dtype.kind not in "iu":
            raise InputError(f'{path} has {values.dtype} in "input_ids", not integers.')
        ids.update(values.ravel().tolist())
    return ids


def _text_ids(path: Path) -> set[int]:
    """Integers between spaces, commas or brackets; of JSON objects, only their `input_ids`."""
    text = _files.read_text(path, limit=records.SIZE_LIMIT)
    if "{" in text:
        lists = re.findall(r'"input_ids"\s*:\s*(\[[^"}]*)', text)
        if not lists:
            raise InputError(f'{path} holds JSON objects, but none has a list "input_ids".')
        text = " ".join(lists)
    ids = set()
    for word in dict.fromkeys(match[0] for match in re.finditer(r"[^\s,;\[\]\"]+", text)):
        if not re.fullmatch(r"-?[0-9]{1,18}(\.0)?", word):
            line = text.count("\n", 0, text.index(word)) + 1
            raise InputError(
                f"{path}, line {line}: {word[:40]!r} is not a token id. Give integers between "
                "spaces or commas, or use --text for text."
            )
        ids.add(int(word.removesuffix(".0")))
    return ids
