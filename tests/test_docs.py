"""The examples in the docs and docstrings run, the tutorial holds, and links lead somewhere."""

import doctest
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The examples of the rules have tests of their own.
RUNNABLE = [p for p in PAGES if p.name != "rules.md" and BLOCK.search(p.read_text("utf-8"))]
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    exec(compile(script.read_text("utf-8"), script, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples_hold(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_readme_links_to_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def output_of(commands, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        commands,
        shell=True,
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def comparable(output):
    """Without what varies between machines: spacing, decimals, and how many audits had time."""
    return " ".join(re.sub(r"\d+\.\d+|\d+(?= audited)", "N", output).split())


@pytest.mark.skipif(sys.platform == "win32", reason="the tutorial uses a POSIX shell")
def test_tutorial_goes_as_it_says(tmp_path):
    script = Path(shutil.copy(ROOT / "examples/tutorial/train.py", tmp_path))
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "py":
            assert block in script.read_text("utf-8")
        elif language == "diff":
            old, new = (line[1:] for line in block.splitlines())
            script.write_text(script.read_text("utf-8").replace(old, new), "utf-8")
        elif language == "console":
            command = re.compile(r"^\$ (.*)\n", re.MULTILINE)
            rest = comparable(output_of("\n".join(command.findall(block)), tmp_path))
            for excerpt in map(comparable, command.sub("", block).split("...\n")):
                assert excerpt in rest
                rest = rest[rest.index(excerpt) + len(excerpt) :]
            assert not rest
        else:  # the CI job runs a command that was tried above
            assert block.replace("- run:", "$") in page
