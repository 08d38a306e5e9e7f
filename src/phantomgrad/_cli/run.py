"""`phantomgrad run`."""

import contextlib
import io
import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

import click

from phantomgrad import _files
from phantomgrad._cli.output import CLEAN, FINDINGS, Output, report_options
from phantomgrad._errors import InputError
from phantomgrad._options import Options
from phantomgrad._report import merge, terminal
from phantomgrad._report.model import Report, Unchecked
from phantomgrad._run import parts, spool
from phantomgrad._run.launch import launch
from phantomgrad._run.meeting import Meeting, meet

_CUT_SHORT = "a process was killed, or outlived the script, so its latest steps are missing here"


@click.command(
    "run", context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS]"
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.option(
    "--every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Audit every Nth step in full.  [default: within a time budget]",
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="End the script after N steps."
)
@click.option("--stop", is_flag=True, help="Raise at the first error, before its step is applied.")
@report_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def command(
    *,
    is_module: bool,
    every: int | None,
    steps: int | None,
    stop: bool,
    output: Output,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a training script as `python` would, and audit its steps.

    SCRIPT may also be an installed Python command, such as `pytest` or `torchrun`.
    Options go before SCRIPT; all that follows it is the script's own. The report goes to standard
    error. The exit status is 0 with no findings, 10 with findings, 11 if nothing was audited, and
    the script's own if that failed.
    """
    target = ["-m", script] if is_module else ["--", _find_script(script)]
    output.check(*([] if is_module else target[1:]))
    settings = output.settings
    config = str(output.config or settings.root / "pyproject.toml") if settings.entries else None
    with meet() as meeting:
        options = Options(every=every, steps=steps, stop=stop)
        orders = spool.Orders(str(meeting.folder), options, config, settings.allow)
        reader, shown = spool.Reader(meeting.folder), set[Hashable]()
        status = launch([*target, *arguments], orders, lambda: _show(reader, meeting, shown))
        is_last = meeting.is_last_to_leave()
        dispatches = reader.read()
        has_stopped = any(dispatch.has_stopped for dispatch in dispatches)
        verdict = CLEAN
        if is_last:
            report = _gather(dispatches, script, 0 if has_stopped else status)
            verdict = _finish(report, output, meeting, parts.part_of(dispatches))
    _exit(FINDINGS if has_stopped else status or verdict)


def _find_script(script: str) -> str:
    """A file, or else the file behind one of this Python's commands, such as `pytest`."""
    if script == "-" or Path(script).is_dir():
        return script
    if not Path(script).exists():
        if script in ("python", "python3"):
            raise InputError("`phantomgrad run` stands in for `python`. Leave that word out.")
        if entry_points(group="console_scripts", name=script):
            installed = shutil.which(script, path=sysconfig.get_path("scripts"))
            script = installed or shutil.which(script) or script
    with _files.reading(script):
        Path(script).stat()
        if not os.access(script, os.R_OK):
            raise PermissionError(13, "Permission denied")
    return script


def _show(reader: spool.Reader, meeting: Meeting, shown: set[Hashable]) -> None:
    """Print the alarms that have come in, each once, whichever process found it."""
    with contextlib.suppress(OSError):
        for dispatch in reader.read():
            for finding in dispatch.report.findings[: dispatch.certain]:
                if finding.is_alarm and (key := merge.identity(finding)) not in shown:
                    shown.add(key)
                    if meeting.claim(key):
                        terminal.print_finding(finding, sys.stderr)


def _gather(dispatches: Sequence[spool.Dispatch], script: str, status: int) -> Report:
    """One report for all processes, which says so if the script did not end well."""
    report = merge.merge([dispatch.report for dispatch in dispatches])
    unchecked, scope = list(report.unchecked), []
    if status:
        how = f"failed with status {status}" if status > 0 else f"was ended by signal {-status}"
        scope.append(f"{script} {how}. This report covers the steps before that.")
        if report.timeline and not report.timeline.watched:
            unchecked, scope = [Unchecked(reason=f"{script} {how} before any backward pass")], []
    elif not dispatches:
        unchecked = [Unchecked(reason=f"{script} ended, and {merge.NOTHING}")]
    if not all(dispatch.is_final for dispatch in dispatches):
        unchecked.append(Unchecked(reason=_CUT_SHORT))
    return replace(report, subject=script, unchecked=tuple(unchecked), scope=tuple(scope))


def _finish(report: Report, output: Output, meeting: Meeting, part: parts.Part | None) -> int:
    files = [path for path in output.files.values() if path != _files.STANDARD_OUTPUT]
    files = [path for path in files if not _files.is_stream(path)]
    versions = parts.growing(part, report, files[0]) if part and files else iter([report])
    report = output.settings.apply(next(versions))
    shown = [f for f in report.findings if f.is_alarm and not meeting.claim(merge.identity(f))]
    status = output.show(report, sys.stderr, shown)
    for later in versions:
        again = {name: path for name, path in output.files.items() if path in files}
        replace(output, files=again, tensorboard=None).emit(later, io.StringIO())
    return status


def _exit(status: int) -> None:
    """End as the script did. A shell stops its own loop only for a command that died of Ctrl-C."""
    if status < 0 and os.name == "posix" and -status in (signal.SIGINT, signal.SIGTERM):
        sys.stderr.flush()
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
