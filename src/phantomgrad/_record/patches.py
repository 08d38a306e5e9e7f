"""Replace attributes for a while, for the events that no dispatch mode is told of."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Set `owner.name`, and afterwards put back exactly what the class or module itself held."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
