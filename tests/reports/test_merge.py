from dataclasses import replace
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from report_samples import at, command, finding, full_report

from phantomgrad._report import merge, stored
from phantomgrad._report.model import Affected, Location, Report, Timeline, Unchecked

AUDITED = Timeline(1, (0,))


def test_saved_reports_become_one_and_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [
        finding(rule="block-change", location=Location(), affected=(Affected(name),))
        for name in "ab"
    ]
    reports = {
        "run.json": full_report(),
        "audit.json": Report(findings=(finding(affected=(Affected("other"),)),), strict=True),
        "diff.json": Report(kind="diff", findings=tuple(blocks), scope=("Weights only.",)),
        "idle.json": Report(kind="run", timeline=Timeline(5)),
    }
    for name, report in reports.items():
        Path(name).write_text(report.to_json())
    assert command("report", *reports, "--json", "all.json").exit_code == 10
    report = stored.load("all.json")
    assert [(f.rule, f.params, f.subjects) for f in report.findings[1:]] == [
        ("rounding", ["head.weight", "other"], ("train.py", "audit.json")),
        ("stop-gradient", ["head.weight"], ("train.py",)),
        ("block-change", ["a"], ("diff.json",)),
        ("block-change", ["b"], ("diff.json",)),
    ]
    assert [item.subjects for item in report.unchecked] == [("train.py",), ("idle.json",)]
    assert (report.strict, len(report.scope), report.terms) == (True, 2, full_report().terms)


def test_one_cause_in_two_checkouts_is_one_finding():
    reports = [Report(findings=(finding(location=at(f"{r}/a.py")),), root=r) for r in ("/x", "/y")]
    assert [f.file for f in merge.combine(reports).findings] == ["/x/a.py"]


def test_an_accepted_finding_hides_no_open_one():
    allowed = finding(technique="straight-through", accepted="meant")
    for other in (finding(), replace(allowed, accepted=None)):
        assert not merge.merge([Report(findings=(allowed, other), timeline=AUDITED)]).ok


def test_equal_unchecked_items_become_one():
    items = [Unchecked(reason="a thread", step=step, ranks=(step,)) for step in (5, 2)]
    report = merge.merge([Report(unchecked=(item,), timeline=AUDITED) for item in items])
    assert report.unchecked == (Unchecked(reason="a thread", step=2, ranks=(2, 5)),)


@given(st.lists(st.dictionaries(st.sampled_from("abcdef"), st.booleans(), min_size=1), min_size=1))
def test_merged_coverage_never_claims_too_much(ranks):
    reports = [
        Report(
            timeline=AUDITED,
            coverage={"gradient": sum(proved.values()) / len(proved)},
            unproved={"gradient": tuple(name for name in proved if not proved[name])},
        )
        for proved in ranks
    ]
    unproved = {name for report in reports for name in report.unproved["gradient"]}
    report = merge.merge(reports)
    assert set(report.unproved["gradient"]) == unproved
    assert report.coverage["gradient"] <= 1 - len(unproved) / len(set().union(*ranks)) + 1e-12
    assert merge.merge(reports[:1] * 3).coverage == reports[0].coverage


def test_report_that_does_not_say_what_it_proved_leaves_nothing_to_claim():
    whole = Report(timeline=AUDITED, coverage={"gradient": 1.0})
    assert merge.combine([whole, Report(timeline=AUDITED)]).coverage == {}
    assert merge.merge([whole, Report(timeline=Timeline())]).coverage == whole.coverage
