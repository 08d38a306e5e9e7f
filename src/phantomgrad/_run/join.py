"""Watch this process, which has just imported torch, on behalf of `phantomgrad run`."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import platform
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import FrameType, TracebackType

from phantomgrad import _settings
from phantomgrad._report.merge import merge
from phantomgrad._run import spool
from phantomgrad._watch.monitor import Monitor
from phantomgrad._watch.parameters import TrackedOptimizer

_SECONDS_BETWEEN_WRITES = 2.0
_PACKAGE = Path(__file__).parent.parent
_DISPATCHERS = ("torch._compile", "torch._dynamo.eval_frame")

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


class _Member:
    """Keeps this process's file in the spool up to date, however the process ends."""

    def __init__(self, orders: spool.Orders, *, record: bool) -> None:
        self._orders = orders
        settings = _settings.load(orders.config) if orders.config else _settings.Settings()
        self._settings = replace(settings, allow=tuple(orders.allow))
        self._begin(record=record)

    def _begin(self, *, record: bool, inherited: Iterable[TrackedOptimizer] = ()) -> None:
        self._path = Path(self._orders.spool, spool.new_name())
        self._written: tuple[int, int, float] = (-1, 0, 0.0)
        self._is_open = True
        options = self._orders.options
        self._monitor = Monitor(options, self._settings, lambda _: self._write(), self._tick)
        self._monitor.home = f"{platform.node()} {self._orders.spool}"
        self._monitor.open(record=record)
        for tracked in inherited:
            if (optimizer := tracked.optimizer()) is not None:
                self._monitor.run.optimizers.of(optimizer, tracked.built)

    def forked(self) -> None:
        """A fork has its parent's optimizers, and a report of its own that begins empty."""
        if self._is_open:
            self._monitor.abandon()
            self._begin(record=False, inherited=self._monitor.run.optimizers)

    def exit_through_multiprocessing(self) -> None:
        """Its forked processes leave without running `atexit`."""
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def finish(self) -> None:
        if self._is_open:
            self._is_open = False
            self._monitor.close()
            self._write()

    def terminated(self, number: int, _frame: FrameType | None) -> None:
        """Leave the report, and then die of the signal as the script would have."""
        try:
            self._write(is_final=True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _tick(self) -> None:
        findings, (revision, step, when) = self._monitor.run.findings, self._written
        is_due = findings.step >= 2 * step or time.monotonic() - when > _SECONDS_BETWEEN_WRITES
        if is_due or findings.revision != revision or self._monitor.stopper.has_stopped:
            self._write()

    def _write(self, *, is_final: bool = False) -> None:
        monitor, findings = self._monitor, self._monitor.run.findings
        self._written = (findings.revision, findings.step, time.monotonic())
        reports = [monitor.report(), *monitor.inner, *monitor.remote.values()]
        if reports := [r for r in reports if r.timeline and r.timeline.watched]:
            is_final = is_final or not self._is_open
            dispatch = spool.Dispatch(
                merge(reports), findings.certain, is_final, monitor.stopper.has_stopped
            )
            if (job := monitor.job) is not None:
                ranks = (job.rank, *monitor.remote)
                dispatch = replace(dispatch, job=job.name, world_size=job.size, ranks=ranks)
            # The parent says so if this file is missing or out of date.
            with contextlib.suppress(OSError):
                spool.write(self._path, dispatch)


def join(orders: str, *, is_script: bool) -> None:
    """Watch this process from now until it ends.

    Any process but the script's own is most often a data loader's worker, so it is recorded only
    once it shows signs of training.
    """
    member = _Member(spool.Orders.loads(orders), record=is_script)
    atexit.register(member.finish)
    multiprocessing.util.register_after_fork(member, _Member.exit_through_multiprocessing)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=member.forked)
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, member.terminated)
    sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)


def _without_our_frames(
    hook: _Hook, kind: type[BaseException], error: BaseException, _: TracebackType | None
) -> None:
    """Show the traceback that `python` would show."""
    chain, seen = [error], set()
    for link in chain:
        seen.add(id(link))
        link.__traceback__ = _stripped(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e and id(e) not in seen]
    hook(kind, error, error.__traceback__)


def _stripped(traceback: TracebackType | None) -> TracebackType | None:
    """Without the watcher's frames, and without those that torch runs only to call into it."""
    kept: list[TracebackType] = []
    is_redispatch = False
    while traceback is not None:
        code = traceback.tb_frame.f_code
        path, module = Path(code.co_filename), traceback.tb_frame.f_globals.get("__name__")
        is_ours = path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "lab")
        if code.co_name == "__torch_dispatch__" and is_ours:
            while kept and kept[-1].tb_frame.f_globals.get("__name__") in _DISPATCHERS:
                kept.pop()
        elif not is_ours and not (is_redispatch and module == "torch._ops"):
            kept.append(traceback)
        is_redispatch = is_ours
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
