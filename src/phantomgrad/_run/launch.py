"""Run a script in a `python` of its own, and pass on the signals that it would have got."""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from phantomgrad._run import arm
from phantomgrad._run.spool import Orders

_POLL, _GRACE = 0.2, 0.25
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1
_WITNESS = """
import os, signal, sys
numbers = [int(number) for number in sys.argv[1:]]
for number in numbers:
    signal.signal(number, lambda number, _: os.write(1, bytes([number])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
os.read(0, 1)
"""
"""A program that prints each signal that it gets, until its input is closed."""


def launch(arguments: Sequence[str], orders: Orders, poll: Callable[[], None]) -> int:
    """Run `python ARGUMENTS`, and call `poll` now and then. A negative status is a signal."""
    paths = [str(Path(__file__).parent / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, arm.ORDERS: orders.dumps(), "PYTHONPATH": os.pathsep.join(paths)}
    environment[arm.IS_SCRIPT] = "1"
    command = [sys.executable, *_interpreter_flags(), *arguments]
    if os.name != "posix":
        return _launch_plainly(command, environment, poll)

    ours: dict[int, float] = {}
    numbers = [n for n in map(signal.Signals.__getitem__, _FORWARDED) if not _is_ignored(n)]
    handlers = {
        n: signal.signal(n, lambda n, _: ours.update({n: time.monotonic()})) for n in numbers
    }
    try:
        with _witness(numbers) as witness:
            assert witness.stdout is not None
            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_tie())
            _supervise(child, witness.stdout.fileno(), ours, poll)
        return child.returncode
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _witness(numbers: Sequence[int]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(number)) for number in numbers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, numbers),
    )


def _supervise(
    child: "subprocess.Popen[bytes]", heard: int, ours: dict[int, float], poll: Callable[[], None]
) -> None:
    """Ctrl-C reaches the whole process group, and `kill` only this process.

    The script must get each signal once. So one is passed on unless the witness, which is in the
    group and which nobody knows to kill, has heard it too.
    """
    theirs: dict[int, float] = {}
    while child.poll() is None:
        poll()
        if select.select([heard], [], [], _POLL)[0]:
            numbers = os.read(heard, 4096)
            time.sleep(0 if numbers else _POLL)  # Somebody has killed the witness after all.
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(child.pid) == os.getpgrp():
                    theirs |= dict.fromkeys(numbers, time.monotonic())
        for number, when in list(ours.items()):
            if theirs.get(number, -math.inf) > when - _GRACE:
                del ours[number], theirs[number]
            elif time.monotonic() > when + _GRACE:
                del ours[number]
                child.send_signal(number)


def _launch_plainly(
    command: list[str], environment: dict[str, str], poll: Callable[[], None]
) -> int:
    child = subprocess.Popen(command, env=environment)
    while child.poll() is None:
        try:
            child.wait(_POLL)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            poll()
    return child.returncode


def _is_ignored(number: int) -> bool:
    """Under `nohup` the script must inherit the ignoring."""
    return signal.getsignal(number) == signal.SIG_IGN


def _tie() -> Callable[[], object] | None:
    """On Linux, have the script die with this process, so that killing one kills both."""
    if sys.platform != "linux":
        return None
    control = ctypes.CDLL(None).prctl
    return lambda: control(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _interpreter_flags() -> list[str]:
    """This interpreter's own, except those that would keep the script from joining."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if "-u" in sys.orig_argv[: -len(sys.argv)] else []
    return [flag for flag in flags if flag not in ("-I", "-E", "-S")] + unbuffered
