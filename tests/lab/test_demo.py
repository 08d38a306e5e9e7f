import json
import linecache
import re

import pytest
from click.testing import CliRunner

from phantomgrad._cli import main


def invoke(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_the_cycle_is_the_published_table():
    assert invoke("lab", "cycle").splitlines()[1:] == [
        "   0  [ 1,  0]  0.000000  [ 1, -1]",
        "   1  [ 0,  1]  0.000000  [ 1,  1]",
        "   2  [-1,  0]  0.000000  [-1,  1]",
        "   3  [ 0, -1]  0.000000  [-1, -1]",
        "   4  [ 1,  0]  0.000000  [ 1, -1]",
    ]


@pytest.mark.parametrize(
    "experiment",
    [
        ["cycle"],
        ["life", "--generations", 3],
        ["life", "--generations", 3, "--optimizer", "adamw", "--lr", 2e-5],
        ["life", "--generations", 3, "--optimizer", "rmsprop"],
    ],
)
def test_the_audit_has_one_finding_at_the_line_that_rounds(tmp_path, experiment):
    invoke("lab", *experiment, "--audit", "--json", tmp_path / "results.json")
    report = json.loads((tmp_path / "results.json").read_text())["audit"]
    [finding] = report["findings"]
    assert finding["rule"] == "rounding"
    assert linecache.getline(finding["file"], finding["line"]).strip() == "return (C + u) - C"
    assert not report["unchecked"]


def test_the_demo_learns_passes_the_honest_step_and_names_the_line_in_the_other():
    training, honest, phantom = invoke("demo").split("The audit of a step")
    assert re.search(r"auxiliary loss +0\.000000", training)
    assert re.search(r"Accuracy went from \d\d% to (9\d|100)%", training)
    assert "error[" not in honest
    assert "warning[" not in honest
    assert "error[rounding]" in phantom
    assert "return (C + u) - C" in phantom
    assert "hidden.weight" in phantom
