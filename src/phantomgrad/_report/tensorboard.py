"""A report as TensorBoard events: each term's value beside its gradient norm.

TensorBoard groups charts by what comes before a tag's first slash, so each term is a group.
"""

import io
import secrets
import textwrap
import time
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
    _files.check_writable(_new_file(folder))


def write(report: Report, folder: Path) -> None:
    """Add one event file to `folder`, which may be the one that the training itself logs to."""
    check(folder)
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    now = time.time()
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    for tag, step, number in _scalars(report):
        events.append(Event(wall_time=now, step=step))
        events[-1].summary.value.add(tag=tag, simple_value=number)

    events.append(Event(wall_time=now))
    text = events[-1].summary.value.add(tag="phantomgrad/report")
    text.metadata.plugin_data.plugin_name = "text"
    text.tensor.dtype = "DT_STRING"
    # The dashboard renders Markdown, in which only an indented block stays text.
    text.tensor.string_val.append(textwrap.indent(terminal.render(report), "    ").encode())

    buffer = io.BytesIO()
    records = RecordWriter(buffer)
    for event in events:
        records.write(event.SerializeToString())
    _files.write_atomically(_new_file(folder), buffer.getvalue())


def _new_file(folder: Path) -> Path:
    return folder / f"events.out.tfevents.{int(time.time())}.phantomgrad.{secrets.token_hex(4)}"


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
