"""The options that every command with a report shares, and what they do with the report."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import click

from phantomgrad import _files, _settings
from phantomgrad._errors import InputError
from phantomgrad._report import terminal
from phantomgrad._report.model import Finding, Report

CLEAN, BAD_INPUT, FINDINGS, NOTHING_AUDITED = 0, 2, 10, 11

_FORMATS = {"json": "stored", "html": "html", "sarif": "sarif"}
"""For each option, the module of `_report` whose `render` makes the file."""
_WORK = (".py", ".ipynb", ".sh", ".toml", ".yaml", ".yml", ".pt", ".pth", ".ckpt", ".safetensors")
"""Such a file follows `--html` only when that is taken for a flag."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """Where a report goes, and what makes it fail. `settings` includes the command's options."""

    settings: _settings.Settings = field(default_factory=_settings.Settings)
    files: Mapping[str, Path] = field(default_factory=dict)
    tensorboard: Path | None = None
    config: Path | None = None

    @property
    def strict(self) -> bool:
        return self.settings.strict

    @property
    def fail_on(self) -> str:
        return self.settings.fail_on

    def check(self, *inputs: _files.StrPath) -> None:
        """Refuse, before the work starts, a path that is unwritable or is one of the `inputs`."""
        taken = {os.path.realpath(path): "an input" for path in (*inputs, self.config) if path}
        for name, path in self.files.items():
            if path != _files.STANDARD_OUTPUT:
                _files.check_writable(path)
            real = os.path.realpath(path)
            if real in taken and not path.is_char_device():
                raise InputError(f"--{name} would overwrite {path}, which is {taken[real]}.")
            if path.suffix.lower() in _WORK and path.is_file():
                raise InputError(f"--{name} would overwrite {path}. Give it the report's name.")
            taken[real] = f"also the file for --{name}"
        if self.tensorboard:
            _reporter("tensorboard").check(self.tensorboard)

    def emit(self, report: Report, file: IO[str] | None = None) -> int:
        """Apply the settings, print the report to `file`, write it, and give the exit status."""
        return self.show(self.settings.apply(report), file)

    def show(
        self, report: Report, file: IO[str] | None = None, shown: Collection[Finding] = ()
    ) -> int:
        """As `emit`, for a report as it stands. No failure to write costs another format.

        The terminal gives only the titles of the findings in `shown`.
        """
        if _files.STANDARD_OUTPUT in self.files.values():
            file = sys.stderr
        jobs = [functools.partial(_print, report, file, shown)]
        jobs += [functools.partial(_write, report, *item) for item in self.files.items()]
        if self.tensorboard:
            jobs.append(functools.partial(_reporter("tensorboard").write, report, self.tensorboard))
        status = self.status(report)
        for job in jobs:
            try:
                job()
            except InputError as error:
                with contextlib.suppress(OSError, ValueError):
                    click.echo(f"Error: {terminal.plain(str(error))}", err=True)
                status = BAD_INPUT
        return status

    def status(self, report: Report) -> int:
        """The exit status for a report to which the settings have been applied."""
        if report.is_empty:
            return NOTHING_AUDITED
        return FINDINGS if self.settings.fails(report) else CLEAN


def _reporter(name: str) -> Any:
    return import_module(f"phantomgrad._report.{name}")


def _print(report: Report, file: IO[str] | None, shown: Collection[Finding]) -> None:
    # A reader that has left, or a stream that the script closed, is no failure.
    with _files.writing("the terminal report"), contextlib.suppress(BrokenPipeError, ValueError):
        terminal.print_report(report, file, shown)


def _write(report: Report, name: str, path: Path) -> None:
    text = _reporter(_FORMATS[name]).render(report)
    if path != _files.STANDARD_OUTPUT:
        _files.write_atomically(path, text)
        return
    with _files.writing("standard output"):
        click.echo(text.encode(), nl=False)


def _path_option(name: str, metavar: str, text: str) -> Callable[[Any], Any]:
    def fix(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
        # The audited script may change the working directory before the report is written.
        return path if path in (None, _files.STANDARD_OUTPUT) else path and path.absolute()

    kind = click.Path(path_type=Path, readable=False)
    return click.option(name, type=kind, metavar=metavar, callback=fix, help=text)


_OPTIONS = (
    _path_option("--json", "FILE", "Write the report as JSON ('-' for standard output)."),
    _path_option("--html", "FILE", "Write the report as one HTML page that works offline."),
    _path_option("--sarif", "FILE", "Write the report as SARIF 2.1.0, for code scanning."),
    _path_option("--tensorboard", "DIR", "Write each term's value and gradient norm as events."),
    click.option(
        "--allow",
        multiple=True,
        metavar="NAME",
        help="Accept every finding that fits this technique, such as straight-through. Repeatable.",
    ),
    click.option("--strict", is_flag=True, help="Also fail if anything is unchecked."),
    click.option(
        "--fail-on",
        type=click.Choice(_settings.FAIL_LEVELS, case_sensitive=False),
        help="The mildest finding that gives exit status 10.  [default: warning]",
    ),
    _path_option("--config", "FILE", "Read settings here, not in the nearest pyproject.toml."),
)


def _take_output(options: dict[str, Any]) -> Output:
    """Remove the report options from a command's, and gather them."""
    config = options.pop("config")
    settings = _settings.load(config, allow=options.pop("allow"))
    settings = replace(
        settings,
        strict=options.pop("strict") or settings.strict,
        fail_on=options.pop("fail_on") or settings.fail_on,
    )
    files = {name: path for name in _FORMATS if (path := options.pop(name))}
    tensorboard = options.pop("tensorboard")
    return Output(settings=settings, files=files, tensorboard=tensorboard, config=config)


def report_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the report options, which reach it as one argument, `output`."""

    @functools.wraps(function)
    def command(*args: Any, **options: Any) -> Any:
        try:
            output = _take_output(options)
            return function(*args, output=output, **options)
        except InputError as error:
            # An error may quote a name from a file that somebody else made.
            raise InputError("\n".join(map(terminal.plain, str(error).split("\n")))) from None

    for option in reversed(_OPTIONS):
        option(command)
    return command
