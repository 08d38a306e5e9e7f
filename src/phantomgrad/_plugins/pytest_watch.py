"""The hooks behind `pytest --phantomgrad`."""

import contextlib
import json
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import phantomgrad
from phantomgrad import _files, _settings
from phantomgrad._errors import InputError
from phantomgrad._report import merge, source, stored, wording
from phantomgrad._report.model import Report

if TYPE_CHECKING:
    from phantomgrad._watch.watcher import Watcher

_WATCHED = pytest.StashKey[Report]()


class Plugin:
    """Under pytest-xdist, workers watch, and the reports travel with pytest's own."""

    def __init__(self, config: pytest.Config) -> None:
        self._folder, self._root = config.invocation_params.dir, source.repository()
        settings = _settings.load(allow=config.option.phantomgrad_allow)
        self._settings = replace(
            settings, strict=settings.strict or config.option.phantomgrad_strict
        )
        self._reports: list[Report] = []
        self._json: Path | None = None
        if config.option.phantomgrad_json and not hasattr(config, "workerinput"):
            self._json = self._folder / config.option.phantomgrad_json
            if self._json.suffix != ".json" and self._json.is_file():
                raise InputError(
                    f"--phantomgrad-json would overwrite {self._json}. Name a .json file."
                )
            _files.check_writable(self._json)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # The marker nearest to the test comes first, and overrules those of its class and module.
        marks = [*item.iter_markers("phantomgrad")][::-1]
        watcher = self._watcher(**{k: v for mark in marks for k, v in mark.kwargs.items()})
        if watcher is None:
            return (yield)
        try:
            with watcher:
                yield
        finally:
            report = replace(watcher.report, subject=item.nodeid, root=self._root)
            if has_trained := bool(report.timeline and report.timeline.watched):
                item.stash[_WATCHED] = report
        if has_trained and self._settings.fails(report):
            pytest.fail(str(report), pytrace=False)
        return None

    def _watcher(
        self,
        *,
        watch: bool = True,
        allow: Iterable[str] = (),
        strict: bool = False,
        every: int | None = None,
    ) -> "Watcher | None":
        if not watch:
            return None
        allow = [*self._settings.allow, *([allow] if isinstance(allow, str) else allow)]
        # A fixture may have moved to a folder with other settings, or with none.
        with contextlib.chdir(self._folder):
            return phantomgrad.watch(
                allow=allow, strict=strict or self._settings.strict, every=every
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if call.when == "call" and _WATCHED in item.stash:
            vars(outcome)["phantomgrad"] = item.stash[_WATCHED].to_json()
            del item.stash[_WATCHED]
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := vars(report).get("phantomgrad"):
            self._reports.append(stored.from_dict(json.loads(text)))

    def pytest_sessionfinish(self) -> None:
        if self._json:
            _files.write_atomically(self._json, self._combined().to_json())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        report = self._combined()
        terminalreporter.section("phantomgrad")
        for item in report.unchecked if self._reports else ():
            if item.accepted is None:
                tests = wording.some(item.subjects or [report.subject], 3)
                terminalreporter.line(source.plain(f"unchecked in {tests}: {item.reason}"))
        for title in wording.unexplained(report):
            terminalreporter.line(f"the reason is still a placeholder in the entry for {title}")
        terminalreporter.line(
            f"{wording.count(len(self._reports), 'test')} trained. {wording.verdict(report)}.",
            **{{"error": "red", "warning": "yellow", "good": "green"}[wording.mood(report)]: True},
        )

    def _combined(self) -> Report:
        return merge.combine(self._reports) if self._reports else merge.merge([])
