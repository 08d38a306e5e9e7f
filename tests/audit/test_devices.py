"""Accelerators: a stand-in without float64, and CUDA where there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from audit.kit import assert_clean
from torch import nn

import phantomgrad as pg
from phantomgrad._record import budget

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def on_stand_in():
    if torch.accelerator.is_available() or not hasattr(torch._C, "_acc"):
        pytest.skip("needs a machine without an accelerator, and a torch that can stand one in")
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "audit.on_stand_in"]
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_rules_give_the_same_verdicts_without_float64(on_stand_in):
    verdicts = on_stand_in["verdicts"]
    assert len(verdicts) == 16
    assert {name: found for name, (found, expected) in verdicts.items() if found != expected} == {}


def test_host_waits_for_the_device_a_few_times_at_any_depth(on_stand_in):
    for waits, found in on_stand_in["waits"]:
        assert found == []
        assert 0 < waits <= 50


def test_watched_loop_draws_the_same_numbers_on_the_device(on_stand_in):
    assert on_stand_in["watched"] == [True, 3, ["rounding"]]


def assert_clean_and_phantom_found(loss, model):
    assert_clean(pg.audit(loss, model))
    weight = next(model.parameters())
    report = pg.audit(lambda: loss() + ((2.0**30 + weight.flatten()[0].float()) - 2.0**30), model)
    assert [finding.rule for finding in report.findings] == ["rounding"]


@cuda
@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_lstm_is_checked(dropout):
    lstm, x = nn.LSTM(16, 16, 2, dropout=dropout).cuda(), torch.randn(9, 4, 16, device="cuda")
    assert_clean_and_phantom_found(lambda: lstm(x)[0].square().mean(), lstm)


@cuda
@pytest.mark.usefixtures("either_size")
def test_atomics_and_tf32_are_no_finding():
    layers = [m for _ in range(12) for m in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))]
    model, x = nn.Sequential(*layers).cuda(), torch.randn(4, 32, 24, 24, device="cuda")
    labels = torch.randint(32, (4, 192, 192), device="cuda")

    def loss():
        return F.cross_entropy(F.interpolate(model(x), size=192, mode="bilinear"), labels)

    assert_clean_and_phantom_found(loss, model)


@cuda
def test_compiled_model_that_has_trained_is_audited(monkeypatch):
    monkeypatch.setattr(budget, "SMALL", 0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).cuda()
    compiled, x = torch.compile(model), torch.randn(16, 32, device="cuda")
    compiled(x).square().mean().backward()
    assert_clean_and_phantom_found(lambda: compiled(x).square().mean(), model)
