import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ET

from report_samples import command

TESTS = """
import pytest
import torch


def train(extra):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(2, 8, 4):
        optimizer.zero_grad()
        (model(x).square().mean() + extra(model.bias[0])).backward()
        optimizer.step()


def phantom(w):
    return (2.0**30 + w) - 2.0**30


def test_phantom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(phantom)


def test_honest():
    train(torch.square)


def test_no_training():
    assert torch.ones(1)


@pytest.mark.phantomgrad(watch=False)
def test_unwatched():
    train(phantom)


@pytest.mark.phantomgrad(alow="baseline")
def test_misspelt():
    train(phantom)


def test_own_failure():
    train(torch.square)
    raise KeyError("its own")
"""


def run_pytest(folder, *options):
    """The output, and the message of each test that failed."""
    plugins = ["-p", "phantomgrad._plugins.pytest_options", "-p", "xdist.plugin"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *plugins,
            "--strict-markers",
            "--junitxml=j.xml",
            *options,
        ],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    cases = ET.parse(folder / "j.xml").iter("testcase")
    return done.stdout, {case.get("name"): case[0].text for case in cases if len(case)}


def test_only_the_test_with_a_finding_fails_until_it_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_it.py").write_text(TESTS)
    output, failed = run_pytest(tmp_path, "--phantomgrad", "-n1", "--phantomgrad-json=r.json")
    assert sorted(failed) == ["test_misspelt", "test_own_failure", "test_phantom"]
    assert failed["test_misspelt"].endswith("only the keywords watch, allow, strict, every.")
    assert "Captured stderr" not in output
    assert "error[rounding]" in failed["test_phantom"]
    assert "KeyError" in failed["test_own_failure"]
    assert "3 tests trained. Found 1 error." in output
    (found,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert found["subjects"] == ["test_it.py::test_phantom"]

    assert command("accept", "r.json", "--reason", "meant").exit_code == 0
    assert sorted(run_pytest(tmp_path, "--phantomgrad")[1]) == ["test_misspelt", "test_own_failure"]


def test_plugin_loads_nothing_when_it_is_off(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    assert not {'torch', 'rich', 'phantomgrad._settings'} & sys.modules.keys()"
    )
    output, failed = run_pytest(tmp_path)
    assert "1 passed" in output
    assert not failed
