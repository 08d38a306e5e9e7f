"""Short steps of many tensors are skimmed. What happens in one of them must still come out."""

import math

import pytest
import torch
from loop.loops import adam, alarms, batches, loss_of, mlp, watched

from phantomgrad._watch import scheduler

LATE = 21


@pytest.fixture(autouse=True)
def _every_step_is_short(monkeypatch):
    monkeypatch.setattr(scheduler, "_SECONDS_PER_TENSOR", math.inf)


def train(edit, when=(LATE,)):
    model = torch.nn.Sequential(*(mlp(8, 8) for _ in range(6)), mlp())
    optimizer = adam(model, foreach=True)
    for step, batch in enumerate(batches(60)):
        if step in when:
            edit(optimizer, model[3][0].bias)
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def zeroed(optimizer, weight):
    optimizer.state[weight]["exp_avg"].zero_()


def replaced(optimizer, weight):
    optimizer.state[weight]["exp_avg"] = torch.zeros_like(weight)


def rules(report):
    return [finding.rule for finding in alarms(report)]


@pytest.mark.parametrize("edit", [zeroed, replaced])
def test_a_write_to_the_state_is_unchecked_and_found_if_it_recurs(edit):
    never, once, twice = (watched(train, edit, when) for when in [(), (LATE,), (LATE, 45)])
    assert (rules(never), never.unchecked) == ([], ())
    assert ["state was written" in entry.reason for entry in once.unchecked] == [True]
    assert (rules(twice), twice.unchecked) == (["optimizer-state"], ())


def test_writes_that_torch_does_not_count_are_found_after_an_inspected_step(monkeypatch):
    def halved(optimizer, _):
        for state in optimizer.state.values():
            state["exp_avg"].data.mul_(0.5)

    monkeypatch.setattr(scheduler.Scheduler, "inspects", lambda _, step: step == 40)
    assert rules(watched(train, halved, range(LATE, 60))) == ["optimizer-state"]


def test_a_weight_that_is_frozen_and_still_moved_is_found_at_its_step():
    report = watched(train, lambda _, weight: weight.requires_grad_(False))
    assert [(f.rule, f.step) for f in alarms(report)] == [("stale-gradient", LATE)]
