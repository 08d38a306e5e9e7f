"""Program text as tokens that know their line and column."""

import os
import re
from dataclasses import dataclass

from phantomgrad._errors import InputError
from phantomgrad._files import StrPath, read_text

MAX_BYTES = 1 << 20
"""The largest program that is read."""

_CONTEXT = 40


@dataclass(frozen=True)
class Token:
    """A piece of a program. Lines and columns count from 1."""

    text: str
    origin: str
    line: int
    column: int
    source_line: str

    def __str__(self) -> str:
        if not self.text:
            return "the end of the line"
        return ascii(self.text[:_CONTEXT]) + "..." * (len(self.text) > _CONTEXT)

    def end(self) -> "Token":
        """The empty token just after this one, where something that is missing belongs."""
        return Token("", self.origin, self.line, self.column + len(self.text), self.source_line)

    def error(self, message: str) -> InputError:
        """An error that names this token's place, and points at it."""
        start = max(self.column - 1 - _CONTEXT, 0)
        excerpt = self.source_line[start : self.column + _CONTEXT]
        shown = "".join(char if char.isprintable() else " " for char in excerpt)
        return InputError(
            f"{self.origin}, line {self.line}, column {self.column}: {message}\n"
            f"    {shown}\n"
            f"    {'^':>{self.column - start}}"
        )


def is_file(argument: str) -> bool:
    """Whether `argument` names a file or a pipe. It may be a program too long to be a name."""
    return os.path.exists(argument) and not os.path.isdir(argument)  # noqa: PTH110, PTH112


def read(path: StrPath) -> str:
    return read_text(path, limit=MAX_BYTES)


def tokenize(text: str, origin: str, token: re.Pattern[str]) -> list[list[Token]]:
    """The tokens of each line that has any. `#` starts a comment."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin} is too long: a program has at most {MAX_BYTES:,} characters.")
    lines = (
        [
            Token(match[0], origin, number, match.start() + 1, line)
            for match in token.finditer(line.partition("#")[0])
        ]
        for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1)
    )
    return [tokens for tokens in lines if tokens]
