import tomllib
from pathlib import Path

import pytest
import torch
from report_samples import at, command, finding

import phantomgrad as pg
from phantomgrad._report.model import Affected, Location, Report, Timeline, Unchecked

WRITTEN = """\
# our project
[tool.phantomgrad]
strict   = true  # aligned by hand

# this comment belongs to ruff
[tool.ruff]
line-length = 100
"""
OLD = '{ rule = "precision", file = "old.py", reason = "older" }'


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    (tmp_path / "losses.py").touch()
    monkeypatch.chdir(tmp_path)


def saved(*findings, **fields):
    Path("r.json").write_text(Report(findings=findings, **fields).to_json())
    return "r.json"


def accept(*arguments):
    return command("accept", *arguments, "--reason", "meant")


def entries():
    text = Path("pyproject.toml").read_text("utf-8-sig")
    return tomllib.loads(text)["tool"]["phantomgrad"]["accept"]


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_accept_adds_to_the_file_once_and_changes_no_byte_of_it(encoding, ending):
    before = WRITTEN.replace("\n", ending).encode(encoding)
    Path("pyproject.toml").write_bytes(before)
    gap = Unchecked(reason="3 steps ran on a thread", location=at(line=3))
    lineless = finding(rule="not-updated", location=Location(), affected=(Affected("norm"),))
    report = saved(
        finding(), lineless, finding(severity="note", rule="precision"), unchecked=(gap,)
    )
    assert command("report", report).exit_code == 10
    assert accept(report).exit_code == 0
    assert "Nothing to accept" in accept(report).stdout
    assert Path("pyproject.toml").read_bytes().startswith(before)
    assert [entry["reason"] for entry in entries()] == ["meant"] * 3
    assert command("report", report).exit_code == 0


@pytest.mark.parametrize(
    "text",
    [
        f"[tool.phantomgrad]  # ours\naccept = [\n    {OLD},\n]\n",
        f"[tool]  # ours\nphantomgrad = {{ accept = [{OLD}] }}\n",
        f"tool.phantomgrad.accept = [{OLD}]  # ours",
    ],
)
def test_accept_extends_an_inline_list(text):
    Path("pyproject.toml").write_text(text)
    assert accept(saved(finding())).exit_code == 0
    assert [entry["reason"] for entry in entries()] == ["older", "meant"]
    assert "# ours" in Path("pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"location": at(line=99, source="\treturn (C+u)-C  # moved and reformatted")}, 0),
        ({"location": at(source="    return (C + u) - C + (v - v.detach())")}, 10),
        ({"evidence": {"operation": "Flip"}}, 10),
        ({"technique": None}, 10),
    ],
)
def test_only_what_was_accepted_passes(changes, status):
    known = {
        "rule": "wrong-backward",
        "technique": "straight-through",
        "evidence": {"operation": "fake_quantize"},
    }
    accept(saved(finding(**known)))
    assert command("report", saved(finding(**known | changes))).exit_code == status


def test_accepted_unchecked_item_passes_strict_and_is_still_not_complete():
    accept(saved(unchecked=(Unchecked(reason="3 steps ran on a thread"),)))
    later = saved(unchecked=(Unchecked(reason="1,200 steps ran on a thread"),))
    result = command("report", later, "--strict", "--json", "-")
    assert result.exit_code == 0
    assert '"complete": false' in result.stdout
    assert "accepted unchecked: 1,200 steps" in result.stderr
    other = saved(unchecked=(Unchecked(reason="a kernel was not checked"),))
    assert command("report", other, "--strict").exit_code == 10


def test_entry_for_a_fake_quantiser_excuses_no_other_backward_on_its_line():
    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, u: u.square())
        backward = staticmethod(lambda ctx, grad: -grad)

    weight = torch.nn.Parameter(torch.tensor([0.31, 0.72]))

    def audit(last):
        quantise = torch.fake_quantize_per_tensor_affine
        return pg.audit(lambda: last(quantise(weight, 0.1, 0, 0, 255)).sum(), [weight])

    Path("r.json").write_text(audit(torch.square).to_json())
    accept("r.json")
    assert audit(torch.square).ok
    assert not audit(Flip.apply).ok


def test_report_from_another_checkout_gets_entries_for_this_one():
    accept(saved(finding(location=at("/ci/losses.py")), root="/ci"))
    assert entries()[0]["file"] == "losses.py"
    assert command("report", saved(finding())).exit_code == 0


def test_finding_that_no_entry_can_single_out_stays_open():
    result = accept(saved(finding(location=Location(), affected=()), finding(rule="precision")))
    assert (result.exit_code, len(entries())) == (10, 1)
    assert "cannot accept error[rounding]" in result.stdout


@pytest.mark.parametrize(
    ("fields", "reason", "cause"),
    [
        ({"findings": (finding(),)}, " ", "should say why"),
        ({"findings": (finding(),)}, "TODO", "should say why"),
        ({"findings": (finding(rule="from-the-future"),)}, "meant", "is unchanged"),
        ({"timeline": Timeline(), "unchecked": (Unchecked(reason="x"),)}, "meant", "Nothing was"),
    ],
)
def test_refusal_leaves_the_file_alone(fields, reason, cause):
    Path("pyproject.toml").write_text(WRITTEN)
    Path("r.json").write_text(Report(**fields).to_json())
    result = command("accept", "r.json", "--reason", reason)
    assert (result.exit_code, Path("pyproject.toml").read_text()) == (2, WRITTEN)
    assert cause in result.stderr
