"""One entry of the settings: what it matches, and the narrowest one for a given finding."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phantomgrad._report import source
from phantomgrad._report.model import Finding, Frame, Unchecked

_LISTED_PARAMS = 8
_COUNT = re.compile(r"(?<![\w.])\d[\d,]*(?![\w.])")


@dataclass(frozen=True, kw_only=True)
class AcceptEntry:
    """One `[[tool.phantomgrad.accept]]` table. An item must match every key that it has.

    It has `rule` to accept findings, or `unchecked` to accept what could not be checked. In the
    methods, `roots` are the folders that `file` may count from, the settings' own first.
    """

    rule: str | None = None
    unchecked: str | None = None
    technique: str | None = None
    operation: str | None = None
    file: str | None = None
    module: str | None = None
    function: str | None = None
    code: str | None = None
    params: tuple[str, ...] = ()
    reason: str

    @classmethod
    def narrowest(
        cls, item: Finding | Unchecked, roots: Sequence[Path], reason: str
    ) -> "AcceptEntry | None":
        """None for a finding with neither a line nor a parameter to tell it from others."""
        if isinstance(item, Unchecked):
            # Counts, of steps for example, differ from run to run.
            entry = cls(unchecked=_COUNT.sub("*", item.reason).strip(), reason=reason)
        elif item.location.frames or item.params:
            entry = cls(
                rule=item.rule,
                technique=item.technique,
                operation=_operation(item),
                params=() if item.location.frames else _patterns(item.params),
                reason=reason,
            )
        else:
            return None
        if not item.location.frames:
            return entry
        frame = item.location.frames[0]
        entry = replace(entry, function=frame.function or None, code=_code(frame) or None)
        if frame.module and not _is_own(frame, roots):
            return replace(entry, module=frame.module)
        return replace(entry, file=_relative(frame, roots))

    def matches(self, item: Finding | Unchecked, roots: Sequence[Path]) -> bool:
        # Only the innermost frame counts, or an entry for `main` would accept a whole program.
        frame = item.location.frames[0] if item.location.frames else None
        return self._describes(item) and self._is_at(frame, roots)

    def pairs(self) -> list[str]:
        """The keys that say what is accepted, as TOML."""
        values = {key: value for key, value in dataclasses.asdict(self).items() if value}
        return [f"{key} = {_literal(value)}" for key, value in values.items() if key != "reason"]

    def toml(self) -> str:
        lines = ["[[tool.phantomgrad.accept]]", *self.pairs(), f"reason = {_literal(self.reason)}"]
        return "\n".join(lines)

    def _describes(self, item: Finding | Unchecked) -> bool:
        if isinstance(item, Unchecked):
            return self.unchecked is not None and _fits([item.reason.strip()], [self.unchecked])
        return (
            item.rule == self.rule
            and self.technique in (None, item.technique)
            and self.operation in (None, _operation(item))
            and (not self.params or _fits(item.params, self.params))
        )

    def _is_at(self, frame: Frame | None, roots: Sequence[Path]) -> bool:
        if frame is None:
            return not (self.file or self.module or self.function or self.code)
        if self.file and _real(frame.file) not in [_real(root / self.file) for root in roots]:
            return False
        if self.module and not f"{frame.module}.".startswith(f"{self.module}."):
            return False
        if self.code and "".join(self.code.split()) != "".join(_code(frame).split()):
            return False
        return not self.function or f".{frame.function}".endswith(f".{self.function}")


def _operation(finding: Finding) -> str | None:
    name = finding.evidence.get("operation")
    return name if isinstance(name, str) and name else None


def _code(frame: Frame) -> str:
    """A frame's line, without its indentation and its comment."""
    return source.shorten(re.split(r"\s#", source.line_of(frame), maxsplit=1)[0].strip(), 200)


def _fits(texts: Sequence[str], globs: Sequence[str]) -> bool:
    # Names may hold brackets, so `*` is the only wildcard.
    pattern = "|".join(".*".join(map(re.escape, glob.split("*"))) for glob in globs)
    return bool(texts) and all(re.fullmatch(pattern, text, re.DOTALL) for text in texts)


def _patterns(names: list[str]) -> tuple[str, ...]:
    """The names, with `*` for the numbers of layers if there are many."""
    if len(names) > _LISTED_PARAMS:
        names = [re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names]
    return tuple(dict.fromkeys(names))


def _is_own(frame: Frame, roots: Sequence[Path]) -> bool:
    """Code with no file, such as a notebook cell, has only its module's name to go by."""
    name = _relative(frame, roots)
    is_inside = not (name.startswith("../") or Path(name).is_absolute())
    exists = os.path.isfile(roots[0] / name)  # noqa: PTH113 - Path.is_file raises for a long name
    return exists and not source.is_installed(frame) and (is_inside or frame.module == "__main__")


def _relative(frame: Frame, roots: Sequence[Path]) -> str:
    path = _real(frame.file)
    root = next((r for r in map(_real, roots[::-1]) if path.is_relative_to(r)), _real(roots[0]))
    return Path(os.path.relpath(path, root) if path.anchor == root.anchor else path).as_posix()


def _real(path: str | Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except (OSError, ValueError):
        return Path(path)


def _literal(value: str | Sequence[str]) -> str:
    """TOML that is also safe to print: no character in it is invisible."""
    if not isinstance(value, str):
        return f"[{', '.join(map(_literal, value))}]"
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'
