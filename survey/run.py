"""Watch short programs on public libraries, each as written and with a planted phantom.

Usage: python survey/run.py [-v] [LIBRARY[/PROGRAM]]...

Prints what differs from a program's judgement, and then the table for docs/survey.md. Imports cost
more than the programs do, so each library is imported once, and its programs run in forks.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from importlib.metadata import version
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import kit
import torch

import phantomgrad as pg

COLUMNS = (
    "programs",
    "clean",
    "technique named",
    "true find",
    "false alarm",
    "missed",
    "unchecked",
)
COLUMNS += ("phantom found",)
SECONDS = 600
"""After which a program counts as hung."""


def forked(function, *arguments, seconds=None):
    """The result of a call in a fork of this process, or None if that dies or hangs."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: writer.send(function(*arguments))
    )
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(seconds) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def watched(program, allow=()):
    torch.manual_seed(0)
    torch.compiler.reset()
    with pg.watch(allow=allow) as watcher:
        program.run()
    return watcher.report


def place(item):
    return f"{Path(item.file or '').name}:{item.line}"


def judge(program):
    """The columns that a program counts in, how it differs from its judgement, and its report."""
    report = watched(program)
    alarms = [finding for finding in report.findings if finding.is_alarm]
    finds = [f for f in alarms if f.rule == program.fault and f.technique is None]
    named = {f.technique for f in alarms} & program.techniques
    with kit.planted():
        planted = watched(program, named)
    faults = {
        "false alarm": [
            f"{f.rule} ({f.technique}) at {place(f)}"
            for f in alarms
            if f not in finds and f.technique not in named
        ],
        "missed": [
            *program.techniques - named,
            *([program.fault] if program.fault and not finds else []),
        ],
        "unchecked": [f"{item.reason} at {place(item)}" for item in report.unchecked],
    }
    lines = [f"{kind}: {text}" for kind, texts in faults.items() for text in texts]
    columns = [kind for kind, texts in faults.items() if texts]
    columns += ["true find"] if finds else ["technique named"] if named else []
    columns += ["clean"] if report.ok and report.complete else []
    if any(f.rule == "rounding" and f.is_alarm for f in planted.findings):
        columns.append("phantom found")
    else:
        lines.append("the planted phantom is not found")
    return columns, lines, str(report)


def judge_quietly(program):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with Path(os.devnull).open("w") as nowhere:
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        try:
            return judge(program)
        except Exception as error:
            return [], [f"raised {error!r:.300}"], traceback.format_exc()


def survey(library, names, is_verbose):
    """The row of one library, and how many of its programs differ from their judgement."""
    module = importlib.import_module(f"programs.{library}")
    counts, wrong = Counter(), 0
    for program in kit.PROGRAMS:
        if names and program.name not in names:
            continue
        died = [], ["crashed or hung"], ""
        columns, lines, text = forked(judge_quietly, program, seconds=SECONDS) or died
        counts.update(["programs", *columns])
        wrong += bool(lines)
        for line in [*lines, *[text] * is_verbose]:
            print(f"{library}/{program.name}: {line}", flush=True)
    title = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in module.LIBRARIES)
    return getattr(module, "TITLE", title), counts, wrong


def warm_up():
    """Load what torch and the auditor import on first use, once for all forks."""
    model = kit.mlp(2, 2, 1)
    with pg.watch():
        kit.train(model, lambda: model(torch.randn(4, 2)).square().mean())


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def main():
    libraries = sorted(path.stem for path in Path(__file__).with_name("programs").glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("only", nargs="*", metavar="LIBRARY[/PROGRAM]", help=", ".join(libraries))
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report")
    args = parser.parse_args()
    chosen = {}
    for library, _, name in (item.partition("/") for item in args.only or libraries):
        chosen.setdefault(library, []).extend([name] if name else [])
    warm_up()
    results = [forked(survey, *item, args.verbose) for item in chosen.items()]
    rows = [result for result in results if result]
    total = sum((counts for _, counts, _ in rows), Counter())
    print("", row("library", *COLUMNS), row("---", *["--:"] * len(COLUMNS)), sep="\n")
    for title, counts, _ in [*rows, ("all", total, 0)]:
        print(row(title, *(counts[column] for column in COLUMNS)))
    return int(not total or len(rows) < len(results) or any(wrong for *_, wrong in rows))


if __name__ == "__main__":
    sys.exit(main())
