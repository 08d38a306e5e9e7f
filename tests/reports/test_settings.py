import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from report_samples import at, command, finding

import phantomgrad as pg
from phantomgrad import _settings
from phantomgrad._report.model import Affected, Location, Report, Unchecked

HEAD = "[[tool.phantomgrad.accept]]\n"
ENTRY = HEAD + 'rule = "rounding"\nfile = "losses.py"\nfunction = "hide"\nreason = "meant"\n'


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    (tmp_path / "losses.py").touch()
    monkeypatch.chdir(tmp_path)


def load(text):
    Path("pyproject.toml").write_text(text, "utf-8")
    return _settings.load()


def without_line(*names):
    return finding(location=Location(), affected=tuple(map(Affected, names)))


def test_printed_entry_accepts_a_real_finding():
    weight = torch.nn.Parameter(torch.ones(3))

    def loss():
        return (weight * weight.detach()).sum()

    report = pg.audit(loss, [weight])
    assert not report.ok
    load(re.search(r"\[\[tool.*?reason = .*?\n", str(report), re.S)[0])
    report = pg.audit(loss, [weight])
    assert (report.ok, report.unmatched) == (True, ())
    assert report.findings[0].accepted


@pytest.mark.parametrize(
    ("found", "key"),
    [
        (finding(), 'file = "losses.py"'),
        (finding(location=at("env/site-packages/a/b.py", module="a.b")), 'module = "a.b"'),
        (finding(location=at("<cell 3>", module="__main__")), 'module = "__main__"'),
        (without_line("head.weight"), 'params = ["head.weight"]'),
        (without_line(*(f"h.{n}.bias" for n in range(40))), 'params = ["h.*.bias"]'),
    ],
)
def test_entry_names_the_finding_by_what_identifies_it(found, key):
    entry = _settings.Settings().accept(found).entry
    assert key in entry
    assert load(entry).accept(found).accepted


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(min_size=1).filter(str.strip))
def test_entry_is_valid_toml_for_any_name(name):
    found = without_line(name)
    assert load(_settings.Settings().accept(found).entry).accept(found).accepted


@pytest.mark.parametrize(
    "other",
    [
        finding(rule="precision"),
        finding(location=at("other/losses.py")),
        finding(location=at(function="unhide")),
        finding(location=Location(at("env/site-packages/lib.py").frames + at().frames)),
        without_line("head.weight"),
    ],
)
def test_entry_accepts_nothing_else(other):
    report = load(ENTRY).apply(Report(findings=(other,)))
    assert not report.ok
    assert report.unmatched == ('rule = "rounding", file = "losses.py", function = "hide"',)


def test_module_covers_its_submodules_and_params_must_cover_all():
    rules = load(
        f'{HEAD}rule = "rounding"\nmodule = "lib"\nreason = "a"\n'
        f'{HEAD}rule = "rounding"\nparams = ["body.*"]\nreason = "b"\n'
    )
    findings = [finding(location=at(module=name)) for name in ("lib", "lib.ops", "library")]
    findings += [without_line("body.0", "body.1"), without_line("body.0", "head")]
    assert [rules.accept(f).accepted for f in findings] == ["a", "a", None, "b", None]


def test_unmatched_entry_is_reported_and_does_not_fail():
    load(ENTRY)
    Path("r.json").write_text(Report().to_json())
    result = command("report", "r.json", "--strict")
    assert result.exit_code == 0
    assert 'matches nothing: rule = "rounding"' in result.stdout
    assert not _settings.load().apply(Report(kind="diff")).unmatched


def test_nearest_pyproject_counts_unless_another_is_chosen(tmp_path, monkeypatch):
    load(ENTRY)
    found = finding(location=at(tmp_path / "losses.py"))
    Path("a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    assert _settings.load().accept(found).accepted == "meant"
    Path("../pyproject.toml").write_text("[project]\nname = 'inner'\n")
    assert _settings.load().accept(found).accepted is None
    assert _settings.load("../../pyproject.toml").accept(found).accepted == "meant"


def test_settings_set_the_exit_status_and_options_overrule_them():
    load('[tool.phantomgrad]\nstrict = true\nfail-on = "error"\n')
    Path("gap.json").write_text(Report(unchecked=(Unchecked(reason="x"),)).to_json())
    Path("warned.json").write_text(Report(findings=(finding(severity="warning"),)).to_json())
    assert command("report", "gap.json").exit_code == 10
    assert command("report", "warned.json").exit_code == 0
    assert command("report", "warned.json", "--fail-on", "warning").exit_code == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_mean_the_same(encoding):
    text = ENTRY.replace('"losses.py"', r"'.\losses.py'").replace("\n", "\r\n\r\n")
    Path("pyproject.toml").write_bytes(text.encode(encoding))
    assert _settings.load().accept(finding()).accepted == "meant"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ENTRY.replace("rounding", "roundng"), "Did you mean 'rounding'?"),
        (ENTRY.replace("rounding", "Stop_Gradient"), "Did you mean 'stop-gradient'?"),
        (ENTRY.replace("function", "fuction"), "Did you mean 'function'?"),
        (ENTRY.replace("accept", "acept"), "Did you mean 'accept'?"),
        (ENTRY.replace("phantomgrad", "PhantomGrad"), "write [tool.phantomgrad]?"),
        (ENTRY.replace("tool.", "tools."), "write [tool.phantomgrad]?"),
        (ENTRY.replace("tool.", ""), "write [tool.phantomgrad]?"),
        (ENTRY.replace("[[", "[").replace("]]", "]"), "double brackets"),
        (ENTRY.replace('reason = "meant"', ""), "has no reason"),
        (ENTRY.replace("meant", " "), "not empty"),
        (ENTRY.replace('file = "losses.py"', ""), "would accept rounding everywhere"),
        (ENTRY.replace('"hide"', "hide"), "line 4"),
        (ENTRY + 'unchecked = "a thread"', "cannot have rule"),
        ('[tool.phantomgrad]\nallow = ["straight_through"]', "Did you mean 'straight-through'?"),
        ('[tool.phantomgrad]\nallow = ["rounding"]', "is a rule, and allow takes techniques"),
        ("[tool.phantomgrad]\nallow = true", "should be a list"),
        ('[tool.phantomgrad]\nstrict = "no"', "true or false"),
        ('[tool.phantomgrad]\nfail-on = "errors"', "Did you mean 'error'?"),
    ],
)
def test_mistake_is_an_error_that_names_the_way_out(text, cause):
    with pytest.raises(pg.InputError, match=re.escape(cause)):
        load(text)


def test_allowed_technique_accepts_only_its_own_findings_and_never_rounding():
    findings = (
        finding(rule="stop-gradient", technique="straight-through"),
        finding(rule="stop-gradient", technique="policy-ratio"),
        finding(rule="wrong-backward"),
        finding(rule="rounding", technique="straight-through"),
    )
    report = load('[tool.phantomgrad]\nallow = ["straight-through"]').apply(
        Report(findings=findings)
    )
    assert [f.is_alarm for f in report.findings] == [False, True, True, True]
    Path("r.json").write_text(Report(findings=findings[:2]).to_json())
    assert command("report", "r.json").exit_code == 10
    assert command("report", "r.json", "--allow", "policy-ratio").exit_code == 0


def test_entry_with_the_placeholder_is_pointed_out():
    report = load(_settings.Settings().accept(finding()).entry).apply(Report(findings=(finding(),)))
    assert report.ok
    assert "still a placeholder in the entry for error[rounding] at losses.py:14" in str(report)
    assert "still a placeholder" in report.to_html()
    assert "placeholder" not in str(load(ENTRY).apply(Report(findings=(finding(),))))


def test_chosen_file_must_exist():
    with pytest.raises(pg.InputError, match=r"Cannot read absent\.toml: no such file"):
        _settings.load("absent.toml")
