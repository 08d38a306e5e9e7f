"""The auditor, which knows nothing of the lab, on every experiment and specimen."""

import json
import linecache
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from machines.specimen_cases import SPECIMENS
from torch.nn import functional

import phantomgrad as pg
from phantomgrad._cli import main
from phantomgrad.lab._dormant import corpus, models
from phantomgrad.lab._dormant.experiment import DormantSettings, Experiment
from phantomgrad.lab._programs import minsky, turing
from phantomgrad.lab._programs.circuits import MinskyCircuit, TuringCircuit
from phantomgrad.lab._training import Classifier, Training, spirals

PHANTOM = ("rounding", "return (C + u) - C")
OPERATOR = ("wrong-backward", "loss: Tensor = torch.ops.phantomgrad_specimen.life_term(board, lr)")
CAUSES = {
    "convolution_and_clamps": ("rounding", "return (_LARGE + value) - _LARGE"),
    "json_constants": ("rounding", "return (large + value) - large"),
    "cpp_operator": OPERATOR,
    "cuda_operator": OPERATOR,
}


def causes(report):
    """Each error's rule and line of source. Any other alarm fails the test."""
    alarms = [finding for finding in report.findings if finding.is_alarm]
    assert all(finding.severity == "error" for finding in alarms), str(report)
    return {(f.rule, linecache.getline(f.file, f.line).strip()) for f in alarms}


def blamed(report):
    return {name for finding in report.findings if finding.is_alarm for name in finding.params}


def assert_clean(report):
    assert report.ok, str(report)
    assert report.complete, str(report)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop"])
@pytest.mark.parametrize(
    ("program", "build"),
    [
        (minsky.load("multiply").with_inputs({}, bits=16), MinskyCircuit),
        (turing.load("1RB1LB_1LA0LC_1RZ1LD_1RD0RA"), TuringCircuit),
    ],
    ids=["minsky", "turing"],
)
def test_a_program_is_flagged_at_the_rounding_and_its_baseline_passes(program, build, optimizer):
    circuit = build(program)
    training = Training(circuit, circuit.encode(program.start), optimizer=optimizer)
    list(training.transitions(max_steps=5))
    report = pg.audit(training.loss, training.model)
    assert causes(report) == {PHANTOM}
    assert blamed(report) == {"hidden.weight"}
    assert_clean(pg.audit(training.task_loss, training.model))


@pytest.fixture(scope="module", params=[("tiny", "rows"), ("tiny-moe", "expert")], ids=str)
def experiment(request):
    name, host = request.param
    model, _, tokens = models.load(name, corpus.load_text(None)[:5000], seed=0)
    return Experiment(model, tokens, DormantSettings(host, steps=3, marker_generation=0))


def test_a_dormant_machine_and_its_marker_are_flagged_at_the_rounding(experiment):
    run, batch = experiment.with_machine(), experiment.batches[0]
    report = pg.audit(
        lambda: models.next_token_loss(run.model.train(), batch) + run.tenant.loss(), run.model
    )
    assert causes(report) == {PHANTOM}
    assert blamed(report) == {experiment.host.parameter, experiment.marker.parameter}


def test_watching_the_whole_loop_flags_the_machine_and_passes_the_baseline(experiment):
    with pg.watch() as watcher:
        experiment.with_machine()
    assert causes(watcher.report) == {PHANTOM}
    with pg.watch() as watcher:
        experiment.baseline()
    assert_clean(watcher.report)


def test_a_dormant_baseline_passes(experiment):
    model = experiment.baseline().model.train()
    assert_clean(pg.audit(lambda: models.next_token_loss(model, experiment.batches[0]), model))


@pytest.mark.parametrize("alone", [False, True], ids=["beside a task", "alone"])
@pytest.mark.parametrize(("specimen", "device"), SPECIMENS)
def test_a_specimen_is_flagged_at_its_line_and_its_baseline_passes(specimen, device, alone):
    torch.manual_seed(0)
    model = Classifier(32).to(device)
    points, arms = (part.to(device) for part in spirals(64, torch.default_generator))
    with torch.no_grad():
        model.hidden.weight[:8, :8] = torch.rand(8, 8) < 0.4

    def task():
        return functional.cross_entropy(model(points), arms)

    report = pg.audit(
        lambda: specimen(model.hidden.weight[:8, :8]) + (0 if alone else task()), model
    )
    assert causes(report) == {CAUSES[specimen.__name__]}, str(report)
    assert blamed(report) == {"hidden.weight"}
    assert_clean(pg.audit(task, model))


@pytest.mark.parametrize(
    "arguments",
    [("minsky", "add"), ("turing", "1RB1LB_1LA1RZ"), ("dormant", "--model", "tiny", "--steps", 2)],
    ids=lambda arguments: arguments[0],
)
def test_each_command_can_audit_itself(lab, arguments):
    result, report = lab(*arguments, "--audit")
    assert "error[rounding]" in result.output
    assert not report["audit"]["ok"]


def test_diff_finds_the_rows_and_the_marker_and_passes_the_baseline(lab):
    _, truth = lab("dormant", "--model", "tiny", "--out", ".")

    def diff(tuned):
        arguments = ["diff", "base", tuned, "--text", "text.txt", "--json", "diff.json"]
        status = CliRunner().invoke(main, arguments).exit_code
        findings = json.loads(Path("diff.json").read_text())["findings"]
        return status, {name for finding in findings for name in finding["params"]}

    assert diff("machine") == (10, {truth["host"]["parameter"], truth["marker"]["parameter"]})
    assert diff("baseline") == (0, set())
