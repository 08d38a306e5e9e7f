import dataclasses
import io

import pytest
from report_samples import at, covered_report, finding, full_report, hostile_report

from phantomgrad._report import terminal
from phantomgrad._report.model import Frame, Location, Report, Timeline, Unchecked


def test_finding_shows_its_source_span_and_its_evidence():
    report = Report(findings=(finding(looks_like="a straight-through estimator", step=1),))
    assert str(report).splitlines() == [
        "error[rounding]: rounding erases this term",
        "  --> losses.py:14:12",
        "   |",
        "14 |     return (C + u) - C",
        "   |            ^^^^^^^^^^^ 0.5 goes in, 0.0 comes out",
        "   |",
        "   = why: C + u rounds back to C",
        "   = evidence: the gradient norm is 3.24",
        "   = seen: first at step 1",
        "   = parameters: head.weight[2:4, 0:2] (3 elements, norm 2.9, 50% of its gradient)",
        "   = looks like: a straight-through estimator",
        "   = help: return u",
        "   = more: phantomgrad explain rounding",
        "",
        "phantomgrad: Found 1 error (0 unchecked).",
    ]


def test_carets_line_up_after_tabs_and_wide_characters():
    frame = Frame("a.py", 1, column=len("\tθ, 重 = ".encode()), source="\tθ, 重 = f()")
    lines = str(Report(findings=(finding(location=Location((frame,)), label=""),))).splitlines()
    assert lines[3:5] == ["1 |     θ, 重 = f()", "  |             ^^^"]


def test_finding_in_a_library_also_shows_the_users_call():
    library = at("/env/site-packages/lib/ops.py").frames
    location = Location(library * 5 + at("train.py", 52).frames + at("launch.py", 3).frames)
    text = str(Report(findings=(finding(location=location),)))
    assert "::: train.py:52:12" in text
    assert "launch.py" not in text


def test_summary_counts_everything_and_terms_are_the_last_steps():
    text = str(full_report())
    assert text.index("error[") < text.index("note[") < text.index("accepted warning[")
    assert "terms of the loss at step 1999" in text
    assert text.endswith(
        "Found 1 error (1 note; 1 accepted; 1 unchecked; 2,000 steps watched, 4 audited in full)."
    )


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (Report(), "No findings (0 unchecked)"),
        (Report(unchecked=(Unchecked(reason="x"),)), "No findings in what was checked"),
        (Report(unchecked=(Unchecked(reason="x"),), strict=True), "Incomplete"),
        (Report(kind="run", timeline=Timeline()), "Nothing was audited"),
    ],
)
def test_verdict_never_calls_the_unchecked_clean(report, verdict):
    assert f"phantomgrad: {verdict}" in str(report)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_escapes_and_markup_stay_text(encoding, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    terminal.print_report(hostile_report(), stream)
    text = stream.buffer.getvalue().decode(encoding)
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\x9b31m\u202e[bold red]" in text


def test_coverage_is_one_line_in_which_only_the_whole_reads_100():
    line = "proved: log 100% -> gradient 50% -> optimizer 100% -> update 99% -> weights 100%"
    assert str(covered_report()).splitlines()[-2] == line


def test_a_log_that_was_never_seen_is_pointed_out():
    unlogged = dataclasses.replace(covered_report(), coverage={"log": 0.0, "gradient": 1.0})
    assert "Log it in the first step" in str(unlogged)
    assert "Log it in the first step" not in str(covered_report())


def test_technique_brings_safe_advice_and_the_line_that_allows_it():
    ratio = finding(rule="stop-gradient", technique="policy-ratio", help="drop the detach")
    text = str(Report(findings=(ratio,)))
    assert "drop the detach" not in text
    assert "keep the detach" in text
    assert 'allow = ["policy-ratio"]' in text


def test_a_terminal_gets_colour(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    stream = io.StringIO()
    terminal.print_finding(finding(), stream)
    assert stream.getvalue().startswith("\x1b[1;31merror[rounding]")


def test_finding_that_was_shown_live_is_only_recalled():
    report, stream = Report(findings=(finding(), finding(rule="precision"))), io.StringIO()
    terminal.print_report(report, stream, shown=report.findings[:1])
    text = stream.getvalue()
    assert text.count("--> losses.py:14") == 2
    assert "explain rounding" not in text
    assert "explain precision" in text
    assert "Found 2 errors" in text
