"""Run a script in a `python` of its own, and pass on the signals that it would have got."""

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


def launch(arguments: Sequence[str], orders: Orders, poll: Callable[[], None]) -> int:
    """Run `python ARGUMENTS`, and call `poll` now and then. A negative status is a signal."""
    paths = [str(Path(__file__).parent / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, arm.ORDERS: orders.dumps(), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *_interpreter_flags(), *arguments]
    if os.name != "posix":
        return _launch_plainly(command, environment, poll)

    heard, tell = os.pipe()
    os.set_blocking(tell, False)
    os.set_inheritable(tell, True)
    environment[arm.WITNESS] = str(tell)
    ours: dict[int, float] = {}
    numbers = [n for n in map(signal.Signals.__getitem__, _FORWARDED) if not _is_ignored(n)]
    handlers = {
        n: signal.signal(n, lambda n, _: ours.update({n: time.monotonic()})) for n in numbers
    }
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_tie())
        _supervise(child, heard, ours, poll)
        return child.returncode
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(heard)
        os.close(tell)


def _supervise(
    child: "subprocess.Popen[bytes]", heard: int, ours: dict[int, float], poll: Callable[[], None]
) -> None:
    """Ctrl-C reaches both processes and `kill` only this one. The script must get each once."""
    theirs: dict[int, float] = {}
    while child.poll() is None:
        poll()
        if select.select([heard], [], [], _POLL)[0]:
            theirs |= dict.fromkeys(os.read(heard, 4096), time.monotonic())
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
