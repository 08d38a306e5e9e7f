"""Find and read the settings file. A mistake in it is an error, never silently ignored."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from phantomgrad import _files
from phantomgrad._catalog import RULES
from phantomgrad._errors import InputError
from phantomgrad._settings.acceptance import FAIL_LEVELS, Settings
from phantomgrad._settings.entry import AcceptEntry
from phantomgrad._techniques import DESCRIPTIONS

_SIZE_LIMIT = 1 << 22
_KEYS = ("accept", "allow", "strict", "fail-on")
_ENTRY_KEYS = tuple(field.name for field in dataclasses.fields(AcceptEntry))


def load(config: _files.StrPath | None = None, *, allow: Iterable[str] = ()) -> Settings:
    """The settings in `config`, or in the nearest pyproject.toml at or above the working folder.

    The techniques in `allow` are added to those of the file.

    Raises:
        InputError: if the file cannot be read, or has a mistake in `[tool.phantomgrad]`.
    """
    path = _nearest() if config is None else Path(config)
    settings = parse(read(path), path, is_chosen=config is not None) if path else Settings()
    return allowing(settings, allow)


def allowing(settings: Settings, names: Iterable[str]) -> Settings:
    """The settings with more techniques allowed. Raises `InputError` for an unknown one."""
    return dataclasses.replace(settings, allow=_techniques(names, already=settings.allow))


def read(path: Path) -> str:
    return _files.read_text(path, limit=_SIZE_LIMIT)


def parse(text: str, path: Path, *, is_chosen: bool) -> Settings:
    """The settings in a file's text. One that `is_chosen` by name is meant for us alone."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    try:
        return _settings(_table(document, is_chosen=is_chosen), path.absolute())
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


def _settings(table: dict[str, Any], path: Path) -> Settings:
    for key in table:
        _check_known(key, _KEYS, "key", "[tool.phantomgrad]")
    defaults = Settings(root=path.parent, path=path)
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
    allow = _techniques(table.get("allow", ()))
    return dataclasses.replace(
        defaults, entries=entries, allow=allow, strict=strict, fail_on=fail_on
    )


def _techniques(names: object, already: tuple[str, ...] = ()) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Iterable) or isinstance(names, dict):
        raise InputError(f'allow should be a list, such as ["straight-through"], not {names!r}.')
    words = tuple(map(str, names))
    for word in words:
        if word in RULES:
            raise InputError(
                f"{word!r} is a rule, and allow takes techniques: {', '.join(DESCRIPTIONS)}. "
                "Accept single findings with `phantomgrad accept`."
            )
        _check_known(word, [*map(str, DESCRIPTIONS)], "technique", "allow")
    return tuple(dict.fromkeys(already + words))


def _entry(table: dict[str, Any], where: str) -> AcceptEntry:
    values: dict[str, Any] = {}
    for key, value in table.items():
        _check_known(key, _ENTRY_KEYS, "key", where)
        items = value if key == "params" and isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) and item.strip() for item in items):
            wanted = "a list of names" if key == "params" else "a string that is not empty"
            raise InputError(f"{key} in {where} should be {wanted}, not {value!r}.")
        values[key] = tuple(items) if key == "params" else value.strip()
    if "unchecked" in values:
        if stray := sorted(values.keys() & {"rule", "technique", "operation", "params"}):
            raise InputError(f"{where} has unchecked, so it cannot have {stray[0]}. Remove one.")
    elif "rule" in values:
        _check_known(values["rule"], RULES, "rule", where)
    else:
        raise InputError(f'{where} has no rule. Add one, such as rule = "stop-gradient".')
    if "technique" in values:
        _check_known(values["technique"], [*map(str, DESCRIPTIONS)], "technique", where)
    if "reason" not in values:
        raise InputError(f'{where} has no reason. Add reason = "..." to say why it is intended.')
    if not values.keys() & {"file", "module", "params", "unchecked"}:
        raise InputError(
            f"{where} would accept {values['rule']} everywhere. Add file (for your own code), "
            "module (for installed code) or params (for a finding with no source line)."
        )
    if "file" in values:
        values["file"] = values["file"].replace("\\", "/")
    return AcceptEntry(**values)


def _check_known(word: str, known: Collection[str], noun: str, where: str) -> None:
    if word in known:
        return
    close = difflib.get_close_matches(word.lower(), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    raise InputError(f"unknown {noun} {word!r} in {where}. {advice}")
