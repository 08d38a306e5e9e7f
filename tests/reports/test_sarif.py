import json
from pathlib import Path

import jsonschema
import pytest
from report_samples import at, finding, full_report, hostile_report

from phantomgrad._report import sarif, stored
from phantomgrad._report.model import Location, Report, Timeline

SCHEMA = json.loads((Path(__file__).parent / "data" / "sarif-2.1.0-rtm.5.json").read_text())


def run_of(report):
    log = json.loads(sarif.render(report))
    jsonschema.Draft4Validator(SCHEMA).validate(log)
    return log["runs"][0]


def place(result):
    return result["locations"][0]["physicalLocation"]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (tmp_path / "repo" / ".git").mkdir(parents=True)
    (tmp_path / "repo" / "scripts").mkdir()
    monkeypatch.chdir(tmp_path / "repo" / "scripts")
    return tmp_path / "repo"


def test_findings_acceptance_and_gaps_all_reach_sarif():
    run = run_of(full_report())
    assert [(r["ruleId"], r["level"], "suppressions" in r) for r in run["results"]] == [
        ("gradient-edit", "note", False),
        ("rounding", "error", False),
    ]
    assert run["properties"]["accepted"] == [
        {"finding": "warning[stop-gradient] at losses.py:14:12", "reason": "a teacher"}
    ]
    assert all("uri" in place(result)["artifactLocation"] for result in run["results"])
    (gap,) = run["invocations"][0]["toolExecutionNotifications"]
    assert "a thread was not seen" in gap["message"]["text"]


def test_results_have_all_that_github_requires():
    twins = (finding(location=at(line=30)), finding(location=Location()))
    run = run_of(Report(findings=(*full_report().findings, *twins)))
    for rule in run["tool"]["driver"]["rules"]:
        assert 40 < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["markdown"].startswith(rule["shortDescription"]["text"])
    for result in run["results"]:
        assert place(result)["region"].keys() >= {
            "startLine",
            "endLine",
            "startColumn",
            "endColumn",
        }
    assert len(set(map(fingerprint, run["results"]))) == 4


def fingerprint(result):
    return result["partialFingerprints"]["primaryLocationLineHash"]


def test_alert_stays_the_same_when_its_line_moves_or_the_model_grows():
    before, after = finding(), finding(location=at(line=99), affected=())
    prints = [fingerprint(run_of(Report(findings=(f,)))["results"][0]) for f in (before, after)]
    assert prints[0] == prints[1]


def test_a_run_that_saw_nothing_is_not_a_success():
    assert run_of(Report())["invocations"][0]["executionSuccessful"]
    assert not run_of(Report(timeline=Timeline()))["invocations"][0]["executionSuccessful"]


def test_paths_count_from_the_repository_even_in_a_saved_report(repository, monkeypatch):
    report = Report(findings=(finding(location=at(repository / "src" / "my losses.py")),))
    saved = stored.from_dict(stored.to_dict(report))
    here = place(run_of(report)["results"][0])
    monkeypatch.chdir(repository.parent)
    assert place(run_of(saved)["results"][0]) == here
    assert here["artifactLocation"] == {"uri": "src/my%20losses.py", "uriBaseId": "%SRCROOT%"}
    assert [here["region"][key] for key in ("startLine", "startColumn", "endColumn")] == [
        14,
        12,
        23,
    ]


def test_finding_in_a_library_is_placed_at_the_repositorys_call(repository):
    frames = at(repository / ".venv/site-packages/lib.py").frames + at("train.py", 52).frames
    (result,) = run_of(Report(findings=(finding(location=Location(frames)),)))["results"]
    assert place(result)["artifactLocation"]["uri"] == "scripts/train.py"
    assert len(result["stacks"][0]["frames"]) == 2


def test_links_blanks_and_escapes_stay_text():
    result = run_of(hostile_report())["results"][0]
    text = result["message"]["text"]
    assert text.replace("\n", "").isprintable()
    assert r"\[a\](b)" in text
    assert "{{{{ 7 * 7 }}}}" in text
    assert not set('<> \x1b"') & set(place(result)["artifactLocation"]["uri"])
