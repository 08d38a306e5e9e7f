import json
import math

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from report_samples import command, finding, full_report, hostile_report

import phantomgrad as pg
from phantomgrad._report import html, sarif, stored
from phantomgrad._report.model import Frame, Location, Report, Term


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def schema():
    return json.loads(stored.schema())


@pytest.mark.parametrize("report", [Report(), full_report(), hostile_report()])
def test_report_survives_json_and_fits_the_schema(report, schema):
    data = strict_json(report.to_json())
    jsonschema.validate(data, schema)
    assert stored.from_dict(data) == report
    assert str(stored.from_dict(data)) == str(report)
    assert report.to_json().isascii()


def test_real_audit_fits_the_schema(schema):
    weight = torch.nn.Parameter(torch.tensor([0.5, 0.25]))
    report = pg.audit(lambda: ((2.0**30 + weight) - 2.0**30).sum(), {"weight": weight})
    data = strict_json(report.to_json())
    jsonschema.validate(data, schema)
    (found,) = data["findings"]
    assert (data["ok"], found["rule"], found["params"]) == (False, "rounding", ["weight"])
    assert (found["file"], found["step"]) == (__file__, None)
    assert "2.0**30 + weight" in found["source"]


def test_schema_describes_every_field_that_is_written(schema):
    def keys(node):
        if isinstance(node, list):
            return set().union(*map(keys, node))
        if not isinstance(node, dict):
            return set()
        return set(node).union(*(keys(v) for k, v in node.items() if k not in ("evidence", "push")))

    assert keys(stored.to_dict(full_report())) <= keys(schema)


def test_values_that_json_lacks_are_spelt_out():
    evidence = {"gap": math.inf, "row": torch.tensor([math.nan, 1.0]), "dtype": torch.float16}
    report = Report(findings=(finding(evidence=evidence),), terms=(Term(value=math.nan, norm=1),))
    data = strict_json(report.to_json())
    assert data["findings"][0]["evidence"] == {
        "gap": "Infinity",
        "row": ["NaN", 1.0],
        "dtype": "torch.float16",
    }
    assert math.isnan(stored.from_dict(data).terms[0].value)


def test_saved_report_keeps_its_source_when_the_file_is_gone(tmp_path):
    script = tmp_path / "gone.py"
    script.write_text("loss = first_draft()\n")
    text = Report(findings=(finding(location=Location((Frame(str(script), 1),))),)).to_json()
    script.unlink()
    assert "loss = first_draft()" in str(stored.from_dict(json.loads(text)))


def test_minimal_report_with_unknown_fields_reads_no_local_file(tmp_path):
    private = tmp_path / "private.py"
    private.write_text("not for sharing\n")
    found = {"rule": "rounding", "severity": "error", "message": "m", "params": ["w"], "new": 1}
    found |= {"file": str(private), "line": 1, "stack": [{"file": "train.py", "line": 52}]}
    report = stored.from_dict({"schema": 1, "ok": True, "findings": [found], "later": {}})
    assert (report.ok, report.findings[0].params) == (False, ["w"])
    assert "not for sharing" not in str(report) + html.render(report) + report.to_json()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schema": 2, "findings": {}}', "schema 2, which is newer"),
        (full_report().to_json()[:200], "not valid JSON, or is cut short"),
        ("[]", "not a phantomgrad report"),
        ("[" * 100_000, "not valid JSON"),
        ('{"schema": 1, "findings": [{"rule": "x"}]}', "findings[0].severity is missing"),
        ('{"schema": 1, "findings": [], "terms": [{"value": []}]}', "terms[0].value should be a"),
    ],
    ids=["newer", "truncated", "foreign", "nested", "incomplete", "mistyped"],
)
def test_unreadable_report_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    result = command("report", tmp_path / "r.json")
    assert result.exit_code == 2
    assert cause in result.stderr


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


ODD = st.sampled_from([None, True, -1, 0, 10**400, 1e308, "", "NaN", "\0", [], [[]], {}, [{}], [0]])


@given(st.lists(st.tuples(st.integers(0, 10_000), ODD), min_size=1, max_size=2))
def test_damaged_report_is_refused_or_renders_in_every_format(damage):
    data = stored.to_dict(full_report())
    places = list(slots(data))
    for index, value in damage:
        node, key = places[index % len(places)]
        node[key] = value
    try:
        report = stored.from_dict(data)
    except pg.InputError:
        return
    assert all(render(report) for render in (str, stored.render, html.render, sarif.render))
