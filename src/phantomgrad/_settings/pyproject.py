"""Find and read the settings file. A mistake in it is an error, never silently ignored."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from phantomgrad import _files
from phantomgrad._catalog import RULES
from phantomgrad._errors import InputError
from phantomgrad._settings.acceptance import FAIL_LEVELS, Entry, Settings

_SIZE_LIMIT = 1 << 22
_KEYS = ("accept", "strict", "fail-on")
_ENTRY_KEYS = tuple(field.name for field in dataclasses.fields(Entry))


def load(config: _files.StrPath | None = None) -> Settings:
    """The settings in `config`, or in the nearest pyproject.toml at or above the working folder.

    Raises:
        InputError: if the file cannot be read, or has a mistake in `[tool.phantomgrad]`.
    """
    path = _nearest() if config is None else Path(config)
    if path is None:
        return Settings()
    text = _files.read_text(path, limit=_SIZE_LIMIT)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    try:
        return _settings(_table(document, is_chosen=config is not None), path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _nearest() -> Path | None:
    here = Path.cwd()
    candidates = (folder / "pyproject.toml" for folder in (here, *here.parents))
    return next((path for path in candidates if path.is_file()), None)


def _table(document: dict[str, Any], *, is_chosen: bool) -> dict[str, Any]:
    tools = document.get("tool")
    tools = tools if isinstance(tools, dict) else {}
    strays = [f"tool.{name}" for name in tools if name != "phantomgrad" and _is_ours(name)]
    for key, value in document.items():
        if _is_ours(key) or (is_chosen and key in _KEYS):
            strays.append(key)
        elif key.lower() in ("tool", "tools") and key != "tool" and isinstance(value, dict):
            strays += [f"{key}.{name}" for name in value if _is_ours(name)]
    if strays:
        raise InputError(f"{strays[0]!r} is not read. Did you mean to write [tool.phantomgrad]?")
    table = tools.get("phantomgrad", {})
    if not isinstance(table, dict):
        raise InputError("tool.phantomgrad should be a table: write [tool.phantomgrad].")
    return table


def _is_ours(name: str) -> bool:
    return bool(difflib.get_close_matches(name.lower(), ["phantomgrad"], cutoff=0.85))


def _settings(table: dict[str, Any], root: Path) -> Settings:
    for key in table:
        _check_known(key, _KEYS, "key", "[tool.phantomgrad]")
    defaults = Settings(root=root)
    strict, fail_on = table.get("strict", defaults.strict), table.get("fail-on", defaults.fail_on)
    if not isinstance(strict, bool):
        raise InputError(f"strict should be true or false, with no quotes, not {strict!r}.")
    _check_known(str(fail_on), FAIL_LEVELS, "level", "fail-on")
    tables = table.get("accept", [])
    if not isinstance(tables, list) or not all(isinstance(item, dict) for item in tables):
        raise InputError(
            "accept should be a list of tables. Start each entry with "
            "[[tool.phantomgrad.accept]], in double brackets."
        )
    entries = tuple(_entry(item, f"accept entry {n}") for n, item in enumerate(tables, 1))
    return Settings(root=root, entries=entries, strict=strict, fail_on=fail_on)


def _entry(table: dict[str, Any], where: str) -> Entry:
    values: dict[str, Any] = {}
    for key, value in table.items():
        _check_known(key, _ENTRY_KEYS, "key", where)
        items = value if key == "params" and isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) and item.strip() for item in items):
            wanted = "a list of names" if key == "params" else "a string that is not empty"
            raise InputError(f"{key} in {where} should be {wanted}, not {value!r}.")
        values[key] = tuple(items) if key == "params" else value.strip()
    if "rule" not in values:
        raise InputError(f'{where} has no rule. Add one, such as rule = "stop-gradient".')
    _check_known(values["rule"], RULES, "rule", where)
    if "reason" not in values:
        raise InputError(f'{where} has no reason. Add reason = "..." to say why it is intended.')
    if not values.keys() & {"file", "module", "params"}:
        raise InputError(
            f"{where} would accept {values['rule']} everywhere. Add file (for your own code), "
            "module (for installed code) or params (for a finding with no source line)."
        )
    if "file" in values:
        values["file"] = values["file"].replace("\\", "/")
    return Entry(**values)


def _check_known(word: str, known: Collection[str], noun: str, where: str) -> None:
    if word in known:
        return
    close = difflib.get_close_matches(word.lower(), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    raise InputError(f"unknown {noun} {word!r} in {where}. {advice}")
