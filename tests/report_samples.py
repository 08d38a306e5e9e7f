"""Reports for the tests of the formats, and a way to call the command in process."""

from dataclasses import replace

from click.testing import CliRunner

from phantomgrad._cli import main
from phantomgrad._report.model import (
    Affected,
    BlockValues,
    Finding,
    Frame,
    Location,
    Report,
    Term,
    Timeline,
    Unchecked,
)

HOSTILE = "<img src=x onerror=alert(1)></pre>\x1b[2J\x9b31m\u202e[bold red]{{ 7 * 7 }}[a](b)\udc80"


def command(*arguments):
    return CliRunner().invoke(main, [str(item) for item in arguments], catch_exceptions=False)


def at(file="losses.py", line=14, function="hide", module="losses", source=None):
    source = source or "    return (C + u) - C"
    return Location((Frame(str(file), line, function, module, 11, 22, source),))


def finding(**changes):
    heat = ((0.0, 1.0), (2.0, 0.5))
    fields = {
        "rule": "rounding",
        "severity": "error",
        "message": "rounding erases this term",
        "label": "0.5 goes in, 0.0 comes out",
        "why": "C + u rounds back to C",
        "proof": "the gradient norm is 3.24",
        "help": "return u",
        "location": at(),
        "affected": (Affected("head.weight", (8, 4), 2.9, 0.5, 3, ((2, 4), (0, 2)), heat),),
    }
    return Finding(**fields | changes)


def full_report():
    """A run with something in every field."""
    task = at("train.py", 52, "main", "__main__", "    loss = criterion() + aux")
    terms = [
        term
        for step in (0, 1, 700, 1999)
        for term in (
            Term(value=2 / (step + 1), norm=1.0, push={"fc.weight": 1.0}, location=task, step=step),
            Term(value=0.0, norm=3.0 + step, push={"head.weight": 3.0}, location=at(), step=step),
        )
    ]
    history = (BlockValues("base", None, ((1.0, -1.0),)), BlockValues("tuned", 0.5, ((0.0, 1.0),)))
    return Report(
        kind="run",
        subject="train.py",
        findings=(
            finding(severity="note", rule="gradient-edit", location=Location(), history=history),
            finding(step=700, ranks=(0, 1), location=Location(at().frames + task.frames)),
            finding(severity="warning", rule="stop-gradient", accepted="a teacher"),
        ),
        unchecked=(Unchecked(reason="a thread was not seen", location=task, step=3),),
        terms=tuple(terms),
        timeline=Timeline(2000, (0, 1, 700, 1999)),
        unmatched=('rule = "precision", file = "old.py"',),
        scope=("Sampling can miss a step.",),
    )


def covered_report():
    """The full report, with what it proved."""
    return replace(
        full_report(),
        coverage={"log": 1.0, "gradient": 0.5, "optimizer": 1.0, "update": 0.999, "weights": 1.0},
        unproved={"gradient": ("head.weight",), "update": ("norm.weight",)},
    )


def hostile_report():
    """A report with markup and terminal escapes wherever a user's text can go."""
    text = HOSTILE
    location = at(text, 1, text, text, f"x = 1      {text}")
    words = dict.fromkeys(("rule", "message", "label", "why", "proof", "help", "entry"), text)
    bad = finding(
        location=Location(location.frames * 2),
        affected=(Affected(text, heat=((1.0,),)),),
        history=(BlockValues(text, 1.0, ((1.0,),)),) * 2,
        looks_like=text,
        **words,
    )
    return Report(
        subject=text,
        findings=(bad, replace(bad, accepted=text)),
        unchecked=(Unchecked(reason=text, location=location, subjects=(text,), accepted=text),),
        terms=(Term(value=0.0, norm=1.0, push={text: 1.0}, location=location),),
        coverage={text: 0.5},
        unproved={text: (text,)},
        unmatched=(text,),
        scope=(text,),
    )
