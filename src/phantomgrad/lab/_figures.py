"""The file formats of the experiments' figures."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from phantomgrad._errors import InputError

_FORMATS = ("png", "svg", "pdf")


def format_of(path: Path) -> str:
    """The format that a file's suffix asks for."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix and suffix not in _FORMATS:
        raise InputError(f"Cannot write {path}: a figure is one of {', '.join(_FORMATS)}.")
    return suffix or "png"


def encode(figure: Figure, kind: str, dpi: int = 110) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=kind, dpi=dpi)
    return data.getvalue()
