import codecs
import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from report_samples import command, finding, full_report

from phantomgrad import InputError, _files
from phantomgrad._cli.output import Output
from phantomgrad._report.model import Frame, Location, Report, Timeline, Unchecked


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(report):
    Path("r.json").write_text(report.to_json())
    return "r.json"


def fill_the_disk(monkeypatch):
    def fail(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)


WARNED = Report(findings=(finding(severity="warning"),))
NOTED = Report(findings=(finding(severity="note"),))
PARTIAL = Report(unchecked=(Unchecked(reason="a thread"),))


@pytest.mark.parametrize(
    ("report", "options", "status"),
    [
        (Report(), [], 0),
        (WARNED, [], 10),
        (WARNED, ["--fail-on", "error"], 0),
        (full_report(), ["--fail-on", "error"], 10),
        (full_report(), ["--fail-on", "never"], 0),
        (NOTED, [], 0),
        (NOTED, ["--fail-on", "note"], 10),
        (Report(findings=(finding(accepted="meant"),)), [], 0),
        (PARTIAL, [], 0),
        (PARTIAL, ["--strict"], 10),
        (Report(kind="run", timeline=Timeline()), ["--fail-on", "never"], 11),
    ],
)
def test_exit_status(report, options, status):
    assert command("report", saved(report), *options).exit_code == status


def test_saved_report_is_written_in_every_format():
    options = ["--json", "a.json", "--html", "a.html", "--sarif", "a.sarif", "--tensorboard", "tb"]
    result = command("report", saved(full_report()), *options)
    assert "error[rounding]" in result.stdout
    assert sorted(path.name for path in Path().iterdir()) == [
        *sorted(options[1:6:2]),
        "r.json",
        "tb",
    ]
    assert json.loads(Path("a.json").read_text())["unmatched"] == list(full_report().unmatched)
    assert len(list(Path("tb").iterdir())) == 1


def test_dash_keeps_standard_output_for_the_file():
    result = command("report", saved(WARNED), "--json", "-")
    assert json.loads(result.stdout)["ok"] is False
    assert "warning[rounding]" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--json", "absent/a.json"], "folder does not exist"),
        (["--html", "."], "it is a folder"),
        (["--html", "r.json/a.html"], "not a directory"),
        (["--html", "x" * 300], "too long"),
        (["--html", "r.json"], "which is an input"),
        (["--html", "a", "--sarif", "a"], "also the file for --html"),
        (["--tensorboard", "r.json"], "it is a file"),
    ],
)
def test_bad_destination_is_refused_before_any_work(options, cause):
    result = command("report", saved(WARNED), *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert [path.name for path in Path().iterdir()] == ["r.json"]


def test_full_disk_is_found_early_and_costs_no_old_file(monkeypatch):
    Path("a.json").write_text("old")
    fill_the_disk(monkeypatch)
    for attempt in (_files.check_writable, lambda path: _files.write_atomically(path, "new")):
        with pytest.raises(InputError, match="disk is full"):
            attempt("a.json")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.json", "old")]


def test_late_failure_loses_neither_the_terminal_report_nor_other_files(capsys):
    Path("out").mkdir()
    output = Output(files={"json": Path("out/a.json"), "html": Path("a.html")})
    output.check()
    Path("out").rmdir()
    terminal = io.StringIO()
    assert output.emit(WARNED, terminal) == 2
    assert "warning[rounding]" in terminal.getvalue()
    assert "Found 1 warning" in Path("a.html").read_text("utf-8")
    assert "Cannot write out/a.json" in capsys.readouterr().err


def test_closed_terminal_loses_no_file():
    terminal = io.StringIO()
    terminal.close()
    assert Output(files={"json": Path("a.json")}).emit(WARNED, terminal) == 10
    assert json.loads(Path("a.json").read_text())["findings"]


def test_writing_keeps_a_link_and_its_targets_mode():
    Path("target").touch(0o600)
    Path("link").symlink_to("target")
    _files.write_atomically("link", "new")
    assert Path("link").is_symlink()
    assert (Path("target").read_text(), Path("target").stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, ending):
    Path("a.txt").write_bytes(f"é{ending}b{ending}".encode(encoding))
    assert _files.read_text("a.txt", limit=100) == "é\nb\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\né".encode("cp1252"), "line 2 holds the byte 0xe9"),
        ("ab".encode("utf-16-le"), "NUL bytes"),
        (codecs.BOM_UTF16_LE + b"a", "not UTF-16"),
        (b"a" * 101, "limit for such a file is 100 bytes"),
    ],
)
def test_unreadable_text_names_the_cause(data, cause):
    Path("a.txt").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        _files.read_text("a.txt", limit=100)


def test_a_saved_report_is_accepted_in_another_checkout(tmp_path):
    made_there = finding(location=Location((Frame("/ci/losses.py", 3, "hide"),)))
    Path("pyproject.toml").write_text(
        '[[tool.phantomgrad.accept]]\nrule = "rounding"\nfile = "losses.py"\nreason = "meant"'
    )
    assert command("report", saved(Report(findings=(made_there,), root="/ci"))).exit_code == 0
    assert command("report", saved(Report(findings=(made_there,), root="/else"))).exit_code == 10


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["explain"], ["report", "r.json"]])
def test_a_full_standard_output_is_a_clear_error(arguments):
    saved(WARNED)
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "phantomgrad", *arguments], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert done.stderr.count(b"\n") == done.stderr.count(b"the disk is full") == 1
