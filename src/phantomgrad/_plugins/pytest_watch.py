"""The hooks behind `pytest --phantomgrad`."""

import json
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from phantomgrad import _files, _settings
from phantomgrad._errors import InputError
from phantomgrad._options import Options
from phantomgrad._report import merge, source, stored, wording
from phantomgrad._report.model import Report
from phantomgrad._watch.watcher import Watcher

_MARKER = {"watch": True, "allow": (), "strict": False, "every": None}
_WATCHED = pytest.StashKey[Report]()


class Plugin:
    """Under pytest-xdist, workers watch, and the reports travel with pytest's own."""

    def __init__(self, config: pytest.Config) -> None:
        self._root = source.repository()
        settings = _settings.load(allow=config.option.phantomgrad_allow)
        self._settings = replace(
            settings, strict=settings.strict or config.option.phantomgrad_strict
        )
        self._reports: list[Report] = []
        self._json: Path | None = None
        if config.option.phantomgrad_json and not hasattr(config, "workerinput"):
            self._json = config.invocation_params.dir / config.option.phantomgrad_json
            if self._json.suffix != ".json" and self._json.is_file():
                raise InputError(
                    f"--phantomgrad-json would overwrite {self._json}. Name a .json file."
                )
            _files.check_writable(self._json)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            watcher = self._watcher(item)
        except InputError as error:
            raise pytest.fail.Exception(f"@pytest.mark.phantomgrad: {error}", False) from None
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

    def _watcher(self, item: pytest.Item) -> Watcher | None:
        options: dict[str, Any] = dict(_MARKER)
        # The marker nearest to the test overrules those of its class and module.
        for mark in [*item.iter_markers("phantomgrad")][::-1]:
            if mark.args or mark.kwargs.keys() - _MARKER.keys():
                raise InputError(f"it takes only the keywords {', '.join(_MARKER)}.")
            options |= mark.kwargs
        if not options["watch"]:
            return None
        settings = replace(
            _settings.allowing(self._settings, options["allow"]),
            strict=options["strict"] or self._settings.strict,
        )
        return Watcher(None, Options(every=options["every"]), settings, is_quiet=True)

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
