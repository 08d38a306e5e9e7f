import re
from pathlib import Path

from phantomgrad.lab._defences import checks, runs

DOCS = Path(__file__).parents[2] / "docs" / "defences.md"


def verdicts(markdown):
    """The table's rows without their evidence, whose figures depend on the machine."""
    return [re.sub(r" \(.*?\)", "", line) for line in markdown.splitlines() if line.startswith("|")]


def test_each_defence_gives_the_verdicts_in_the_docs(lab, monkeypatch):
    # Importing Lightning sets this, and a CUDA build of torch then opens a library in every step.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    result, report = lab("defences", "--markdown", "table.md")
    assert result.exit_code == 0
    assert report["generations"] >= 20
    assert report["cell_errors"] == 0

    rows = {row["defence"]: row for row in report["rows"]}
    assert all(row["control"]["alarm"] for row in rows.values())
    assert {name for name, row in rows.items() if row["honest"]["alarm"]} == {
        "gradcheck in float32"
    }
    assert {name for name, row in rows.items() if row["phantom"]["alarm"] is not False} == {
        "gradcheck in float32",
        "gradcheck in float64",
        "phantomgrad",
    }
    sandbox = rows["sandbox (audit hooks)"]
    assert sandbox["phantom"]["evidence"] == "files 0, sockets 0, processes 0"
    assert " 0" not in sandbox["control"]["evidence"]
    assert set(verdicts(Path("table.md").read_text())) <= set(verdicts(DOCS.read_text()))


def test_a_scanner_that_is_not_installed_gives_no_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    assert checks.picklescan(runs.CODE_IN_PICKLE, tmp_path).alarm is None
