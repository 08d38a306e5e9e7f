"""docs/architecture.md holds: its script gives its finding, and its rule is one file."""

import re
import shutil
import textwrap
from pathlib import Path

from loop.scripts import python, run, write

import phantomgrad

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
SCRIPT, RULE = re.findall(r"^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_the_script_gives_the_finding_and_one_more_file_adds_a_rule(tmp_path, monkeypatch):
    shutil.copytree(Path(phantomgrad.__file__).parent, tmp_path / "src/phantomgrad")
    (place,) = re.findall(r"Save this one as `(.*?)`", PAGE)
    (tmp_path / place).write_text(RULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    explained = python(tmp_path, "-m", "phantomgrad", "explain", "huge-gradient")
    assert RULE.split('"""')[1] in explained.out

    ending = """
        optimizer.zero_grad()
        (1e9 * model(x).sum()).backward()
        optimizer.step()
    """
    write(tmp_path, SCRIPT, textwrap.dedent(ending))
    result = run(tmp_path, "train.py")
    (shown,) = re.findall(r"^\.\.\.\n(.*?)^\.\.\.$", PAGE, re.DOTALL | re.MULTILINE)
    assert " ".join(shown.split()) in " ".join(result.err.split())
    found = {(f["rule"], f["severity"], f["line"], f["step"]) for f in result.report["findings"]}
    assert found == {
        ("stop-gradient", "warning", 7, 0),
        ("gradient-edit", "note", 10, 0),
        ("huge-gradient", "warning", 15, 20),
    }
