"""How a loop is watched. It imports no torch, so the command line can use it."""

from dataclasses import dataclass

from phantomgrad._errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices that `watch` and `phantomgrad run` share."""

    every: int | None = None
    """Audit every so many steps in full, whatever it costs."""
    steps: int | None = None
    """End the program after this many steps."""
    stop: bool = False
    """Raise at the first error."""

    def __post_init__(self) -> None:
        for name, value in (("every", self.every), ("steps", self.steps)):
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"`{name}` must be a whole number of 1 or more, not {value!r}.")
