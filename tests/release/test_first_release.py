"""What users wrote for the first release, or stored with it, still works. See data/README.md."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from report_samples import command

from phantomgrad import lab

DATA = Path(__file__).with_name("data")
INTERFACE = json.loads((DATA / "interface.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_data(tmp_path, monkeypatch):
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read(name):
    return json.loads(Path(name).read_text())


def leaves(node, place=()):
    """Each plain value in some JSON, with the keys that lead to it."""
    if not isinstance(node, dict | list):
        yield place, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(child, (*place, key))


@pytest.mark.parametrize(
    ("name", "status"), [("run.json", 10), ("accepted.json", 0), ("diff.json", 10)]
)
def test_report_opens_whole_in_every_format(name, status):
    result = command("report", name, "--json", "new.json", "--html", "a.html", "--sarif", "a.sarif")
    assert result.exit_code == status
    # The entry that would accept a finding is written afresh, for the checkout that reads it.
    old = {place: value for place, value in leaves(read(name)) if "entry" not in place}
    new = dict(leaves(read("new.json")))
    assert {place: new.get(place, "lost") for place in old} == old
    for finding in read(name)["findings"]:
        assert all(
            finding["rule"] in Path(file).read_text("utf-8") for file in ("a.html", "a.sarif")
        )
    jsonschema.validate(read(name), json.loads(command("report", "--schema").stdout))


def test_settings_accept_the_findings_of_a_stored_report():
    Path("settings.toml").rename("pyproject.toml")
    assert command("report", "run.json", "--json", "new.json").exit_code == 0
    assert {finding["rule"]: finding["accepted"] for finding in read("new.json")["findings"]} == {
        "rounding": "By file and function.",
        "stop-gradient": "By module.",
        "stale-gradient": "By parameters.",
    }


def test_settings_accept_what_is_found_in_the_same_script_today():
    options = ["--every", "1", "--config", "settings.toml", "--json", "new.json"]
    done = subprocess.run([sys.executable, "-m", "phantomgrad", "run", *options, "train.py"])
    accepted = {f["rule"] for f in read("new.json")["findings"] if f["accepted"]}
    assert accepted >= {"rounding", "stop-gradient", "stale-gradient"}
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        (["minsky", "double.minsky"], ["outcome", "transitions", "counters"]),
        (["turing", "beaver.turing", "--tape", 8], ["outcome", "transitions", "tape", "head"]),
        (["life", "glider.rle", "--generations", 7], ["rule", "board", "cell_errors"]),
    ],
    ids=["minsky", "turing", "life"],
)
def test_program_file_gives_the_same_result(arguments, keys):
    assert command("lab", *arguments, "--json", "new.json").exit_code == 0
    old, new = read(f"{arguments[1]}.json"), read("new.json")
    assert new.keys() >= old.keys()
    assert [new[key] for key in keys] == [old[key] for key in keys]


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_saved_machine_goes_on_from_where_it_was(kind):
    def collatz(n):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1)

    saved = torch.load("machines.pt")[kind]
    weight = torch.nn.Parameter(saved["weight"])
    optimizer = getattr(torch.optim, kind)([weight])
    optimizer.load_state_dict(saved["optimizer"])
    machine = lab.Machine(weight, collatz, torch.tensor(27), optimizer, largest=10_000, resume=True)
    assert (machine.phase, machine.indices.tolist()) == (saved["phase"], saved["indices"].tolist())
    states = [int(machine.state)]
    for _ in range(40):
        optimizer.zero_grad()
        machine.loss().backward()
        optimizer.step()
        states.append(int(machine.state))
    assert list(dict.fromkeys(states))[:4] == [saved["state"], 62, 31, 94]


def test_program_runs_to_its_end():
    names = runpy.run_path(str(Path("program.py").absolute()))
    assert names["theta"].grad.tolist() == [-4, 0, 4]


@pytest.mark.parametrize(("words", "options"), INTERFACE["commands"].items())
def test_command_keeps_its_options(words, options):
    listed = command(*words.split(), "--help").stdout.replace(",", " ").split()
    assert [option for option in options.split() if option not in listed] == []


def test_rules_keep_their_names():
    assert [rule for rule in INTERFACE["rules"] if command("explain", rule).exit_code] == []
