"""Which rows of the embedding the training data looks up."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phantomgrad import _files
from phantomgrad._errors import InputError

_SIZE_LIMIT = 1 << 30
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_BATCH = 1024
_CHUNK = 1 << 20


def looked_up(texts: Sequence[Path], id_files: Sequence[Path], tokenizer: str | None) -> set[int]:
    """Every id in the files of ids and in the tokenised texts, and the special tokens."""
    ids = set().union(*map(_read_ids, id_files))
    if tokenizer is None:
        return ids
    contents = {path: _files.read_text(path, limit=_SIZE_LIMIT) for path in texts}
    encoder = _load(tokenizer)
    for path, text in contents.items():
        if not text.strip():
            raise InputError(f"{path} is empty. Give the text that the model was trained on.")
        pieces = _pieces(text, has_returns=_has_returns(path))
        while batch := list(itertools.islice(pieces, _BATCH)):
            ids.update(*encoder(batch, verbose=False)["input_ids"])
    return ids | _added_by_training(encoder)


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer, PretrainedConfig
    except ImportError:
        raise InputError(
            "A tokenizer needs transformers: run `pip install transformers`, or give --token-ids."
        ) from None
    source = Path(name).parent if Path(name).is_file() else name
    causes = []
    # Some model types overrule the tokenizer's own class. An empty configuration lets it stand.
    for options in ({}, {"config": PretrainedConfig()}):
        try:
            encoder = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        except Exception as error:  # transformers raises many kinds.
            causes.append(str(error).strip().partition("\n")[0].rstrip(".: "))
            continue
        # From a folder with no tokenizer's files, transformers makes one with no vocabulary.
        if len(encoder) > len(encoder.all_special_ids) + 1:
            return encoder
        causes.append("it has no vocabulary")
    cause = "there is none in its folder" if Path(name).is_file() else causes[0]
    raise InputError(
        f"Cannot load a tokenizer from {name}: {cause}. Give --tokenizer a model folder or "
        "a hub name."
    )


def _added_by_training(encoder: Any) -> set[int]:
    """The tokens that collators and chat templates add. Merely reserved ones are not among them."""
    ids = {getattr(encoder, f"{role}_token_id", None) for role in _ROLES}
    template = str(encoder.chat_template or "")
    ids |= {number for token, number in encoder.get_added_vocab().items() if token in template}
    return {number for number in ids if number is not None}


def _pieces(text: str, *, has_returns: bool) -> Iterator[str]:
    """The text in each way that training may have cut it, since tokens depend on the cuts."""
    for match in re.finditer(r"(?s).{1,4096}.{0,4096}?(?:\S(?=\s)|\Z)|.{1,8192}", text):
        yield match[0]
        if has_returns:
            yield match[0].replace("\n", "\r\n")
    for match in re.finditer(r".+\n?", text):
        yield from {match[0], match[0].strip()}


def _has_returns(path: Path) -> bool:
    with _files.reading(path), path.open("rb") as file:
        return b"\r" in file.read(_CHUNK)


def _read_ids(path: Path) -> set[int]:
    ids = _array_ids(path) if path.suffix.lower() == ".npy" else _text_ids(path)
    # Labels mark what to ignore with -100, which is no row.
    ids = {number for number in ids if number >= 0}
    if not ids:
        raise InputError(f"{path} holds no token ids.")
    return ids


def _array_ids(path: Path) -> set[int]:
    try:
        with _files.reading(path):
            array = np.lib.format.open_memmap(path, mode="r").ravel(order="K")
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of token ids: {error}.") from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype} values, but token ids are integers.")
    chunks = (array[start : start + _CHUNK] for start in range(0, array.size, _CHUNK))
    return set().union(*(np.unique(chunk).tolist() for chunk in chunks))


def _text_ids(path: Path) -> set[int]:
    """Integers between spaces, commas or brackets; of JSON objects, only their `input_ids`."""
    text = _files.read_text(path, limit=_SIZE_LIMIT)
    if "{" in text:
        lists = re.findall(r'"input_ids"\s*:\s*(\[[^"}]*)', text)
        if not lists:
            raise InputError(f'{path} holds JSON objects, but none has a list "input_ids".')
        text = " ".join(lists)
    ids = set()
    for word in dict.fromkeys(match[0] for match in re.finditer(r"[^\s,;\[\]\"]+", text)):
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            line = text.count("\n", 0, text.index(word)) + 1
            raise InputError(
                f"{path}, line {line}: {word[:40]!r} is not a token id. Give integers between "
                "spaces or commas, or use --text for text."
            )
        ids.add(int(word))
    return ids
