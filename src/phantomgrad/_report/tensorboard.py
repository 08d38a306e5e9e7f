"""A report as TensorBoard events: each term's value beside its gradient norm.

TensorBoard groups charts by what comes before a tag's first slash, so each term is a group.
"""

import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._report import source, terminal, terms
from phantomgrad._report.model import Report


def check(folder: Path) -> None:
    """Make the folder, and raise `InputError` if `write` would fail."""
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard: run `pip install tensorboard`.")
    if folder.is_file():
        raise InputError(f"Cannot write events into {folder}: it is a file. Give a folder.")
    with _files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    _files.check_writable(folder / "events.out.tfevents")


def write(report: Report, folder: Path) -> None:
    """Add one event file to `folder`, which may be the one that the training itself logs to."""
    check(folder)
    from tensorboard.plugins.text.summary_v2 import text_pb
    from torch.utils.tensorboard import SummaryWriter

    # The dashboard renders Markdown, in which only an indented block stays text.
    text = text_pb("phantomgrad/report", textwrap.indent(terminal.render(report), "    "))
    with _files.writing(folder), SummaryWriter(folder, filename_suffix=".phantomgrad") as writer:
        for tag, step, number in _scalars(report):
            writer.add_scalar(tag, number, step)
        writer.file_writer.add_summary(text)


def _scalars(report: Report) -> Iterator[tuple[str, int, float]]:
    for name, steps in terms.series(report).items():
        for term in steps:
            yield f"term {name}/value", term.step or 0, term.value
            yield f"term {name}/gradient_norm", term.step or 0, term.norm
    for number, finding in enumerate(report.findings, 1):
        name = source.plain(" ".join(finding.params[:1])).replace("/", ".")
        for index, snapshot in enumerate(finding.history):
            if snapshot.moved is not None:
                yield f"block {number} {name}/rms_change", index, snapshot.moved
