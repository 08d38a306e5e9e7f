"""Which rows of the embedding the training data looks up."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from phantomgrad._diff import hub, id_files, records
from phantomgrad._errors import InputError

_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_BATCH = 1024


def looked_up(
    texts: Sequence[records.Texts], id_paths: Sequence[Path], tokenizer: str | None
) -> set[int]:
    """Every id in the files of ids and in the tokenised texts, and the special tokens."""
    ids = set().union(*map(id_files.read, id_paths))
    if tokenizer is None:
        return ids
    encoder = _load(tokenizer)
    for text in texts:
        strings = (string for value in text.values for string in _strings(value, encoder))
        pieces = (p for string in strings for p in _pieces(string, has_returns=text.has_returns))
        while batch := list(itertools.islice(pieces, _BATCH)):
            ids.update(*encoder(batch, verbose=False)["input_ids"])
    return ids | _added_by_training(encoder)


def _load(name: str) -> Any:
    """The tokenizer in a folder, beside a file, or on the hub."""
    try:
        from transformers import AutoTokenizer, PretrainedConfig
    except ImportError:
        raise InputError(
            "A tokenizer needs transformers: run `pip install transformers`, or give --token-ids."
        ) from None
    source, revision = Path(name).parent if Path(name).is_file() else name, None
    if model := hub.model(name):
        model.fetch("tokenizer_config.json")  # This says why, if the hub refuses.
        source, revision = model.repo, model.revision
    causes = []
    # Some model types overrule the tokenizer's own class. An empty configuration lets it stand.
    for options in ({}, {"config": PretrainedConfig()}):
        try:
            encoder = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=False, **options
            )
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


def is_saved_with(name: str) -> bool:
    """Whether a tokenizer was saved with a checkpoint. One is often not, with an adapter."""
    if model := hub.model(name):
        return model.fetch("tokenizer_config.json") is not None
    folder = Path(name) if Path(name).is_dir() else Path(name).parent
    return (folder / "tokenizer_config.json").exists()


def _strings(value: object, encoder: Any) -> Iterator[str]:
    """The texts in a value. A chat gives each message, and the whole in the chat template."""
    yield from records.strings(value)
    if encoder.chat_template and isinstance(value, list) and value and isinstance(value[0], dict):
        # A template raises what it likes on a chat that it refuses, and training skipped that.
        with contextlib.suppress(Exception):
            chat = [
                {"role": _SHAREGPT_ROLES.get(m["from"], m["from"]), "content": m["value"]}
                if "from" in m
                else m
                for m in value
            ]
            yield encoder.apply_chat_template(chat, tokenize=False)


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
