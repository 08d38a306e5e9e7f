"""The examples in each rule's text do what the text says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import phantomgrad as pg
from phantomgrad import _explain
from phantomgrad._catalog import RULES
from phantomgrad._cli import main

ONE_STEP = [rule for rule in RULES if "def loss_fn" in _explain.text(rule)]
LOOP = [rule for rule, kinds in RULES.items() if "run" in kinds and rule not in ONE_STEP]


def code_under(heading, rule):
    section = _explain.text(rule).partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def alarms(report):
    return {finding.rule for finding in report.findings if finding.is_alarm}


@pytest.mark.parametrize("rule", ONE_STEP)
def test_one_step_example_is_found_and_its_fix_is_clean(rule):
    names = {}
    exec(re.search(r"```python\n(.*?)```", _explain.manual(), re.DOTALL)[1], names)
    torch.manual_seed(0)
    for heading, expected in ("Example", {rule}), ("Fix", set()):
        exec(code_under(heading, rule), names)
        assert alarms(pg.audit(names["loss_fn"], names["model"])) == expected


@pytest.mark.parametrize("rule", LOOP)
def test_loop_example_is_found_and_its_fix_is_clean(rule):
    for heading, expected in ("Example", {rule}), ("Fix", set()):
        torch.manual_seed(0)
        with pg.watch() as watcher:
            exec(code_under(heading, rule), {})
        assert alarms(watcher.report) == expected, str(watcher.report)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_says_what_why_and_how_to_mend(rule):
    output = CliRunner().invoke(main, ["explain", rule]).output
    for heading in "What it detects", "Why it matters", "Example", "Fix":
        assert heading in output


def test_without_a_rule_all_are_listed():
    output = CliRunner().invoke(main, ["explain"]).output
    assert all(rule in output for rule in RULES)


def test_misspelt_rule_gets_a_suggestion():
    result = CliRunner().invoke(main, ["explain", "stop-gradeint"])
    assert result.exit_code == 2
    assert "Did you mean 'stop-gradient'?" in result.output


def test_the_rules_page_is_current():
    page = Path(__file__).parents[1] / "docs" / "rules.md"
    assert page.read_text(encoding="utf-8") == _explain.manual(), "run `make docs`"


@pytest.mark.parametrize("arguments", ["--help", "lab --help", "run --help", "explain rounding"])
def test_help_answers_without_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "phantomgrad", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "click" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_technique_is_explained_too():
    text = _explain.text("straight-through")
    assert "a straight-through estimator" in text
    assert "--allow straight-through" in text
