import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELL = """%%phantomgrad {options}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(3, 8, 4):
    optimizer.zero_grad()
    (model(x).square().mean() + {extra}).backward()
    optimizer.step()
{last}
"""
PHANTOM = "((2.0**30 + model.bias[0]) - 2.0**30)"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("import torch\n%load_ext phantomgrad").raise_error()
    yield shell
    InteractiveShell.clear_instance()


def run(shell, extra="0", options="", last=""):
    return shell.run_cell(CELL.format(options=options, extra=extra, last=last))


def test_cell_runs_in_the_notebook_and_gives_its_report(shell, capsys):
    assert run(shell, last="40 + 2").result.ok
    assert "model" in shell.user_ns
    assert "42" in capsys.readouterr().out
    report = run(shell, PHANTOM).result
    assert [(f.rule, f.line) for f in report.findings] == [("rounding", 6)]
    assert "2.0**30" in report.to_html()
    assert 'module = "__main__"' in report.findings[0].entry


def test_cell_that_fails_still_shows_what_was_found(shell, capsys):
    result = run(shell, PHANTOM, "found", last="raise KeyError")
    assert [finding.rule for finding in shell.user_ns["found"].findings] == ["rounding"]
    assert isinstance(result.error_in_exec, KeyError)
    assert "Found 1 error" in capsys.readouterr().out


def test_misspelt_technique_stops_the_cell_before_it_runs(shell, capsys):
    assert not run(shell, options="--allow straight_through").success
    assert "Did you mean 'straight-through'?" in capsys.readouterr().err
    assert "model" not in shell.user_ns
