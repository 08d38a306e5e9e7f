"""Weights that never train: no learning rate, no gradient, or a tie that has come undone."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loop.loops import adam, batches, check_pair, faults, loss_of, mlp, sgd, train_step, watched
from torch import nn

FAULTS = {}
fault = faults(FAULTS)


# Learning rates


def scheduled(factor, lr=0.1, steps=40):
    optimizer = sgd(model := mlp(), lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch in batches(steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()  # culprit
        schedule.step()
    return model


@fault("not-updated", "0.weight")
def decay_for_epochs_advanced_at_every_step(faulty):
    return scheduled(lambda n: 0.1 ** (n if faulty else n // 10))


@fault("not-updated", "0.weight")
def numpy_schedule_that_runs_out(faulty):
    return scheduled(lambda n: np.interp(n, [0, 10 if faulty else 40], [1, 0]))


@fault("not-updated", "0.weight")
def tensor_rate_that_runs_out(faulty):
    return scheduled(lambda n: max(0, 1 - n / (10 if faulty else 40)), torch.tensor(0.1))


@fault("not-updated", "0.weight")
def warm_up_by_integer_division(faulty):
    return scheduled(lambda n: n // 30 if faulty else n / 30)


@fault("wrong-update", "0.weight")
def linear_decay_that_goes_on_below_zero(faulty):
    return scheduled(lambda n: 1 - n / (30 if faulty else 38))


def test_a_backbone_may_wait_at_a_rate_of_zero_while_its_head_trains():
    def train():
        model = mlp()
        groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        for step, batch in enumerate(batches(30)):
            optimizer.param_groups[0]["lr"] = 0.1 * (step >= 20)
            train_step(model, optimizer, batch)
        return model

    assert watched(train).findings == ()


# Gradients


def with_knobs(use, *values, steps=5):
    knobs = nn.ParameterDict(zip("ab", map(nn.Parameter, values), strict=False))
    model = nn.ModuleDict({"body": mlp(), "knobs": knobs})
    optimizer = adam(model)
    for step, (x, y) in enumerate(batches(steps)):
        optimizer.zero_grad()
        F.cross_entropy(model.body(use(x, step, *knobs.values())), y).backward()
        optimizer.step()
    return model


@fault("no-gradient", "knobs.a")
def both_factors_of_an_adapter_start_at_zero(faulty):
    def adapt(x, _, down, up):
        return x + x @ down @ up  # culprit

    return with_knobs(adapt, torch.randn(8, 2) * (not faulty), torch.zeros(2, 8))


@fault("no-gradient", "knobs.a")
def softmax_over_one_element(faulty):
    def attend(x, _, query):
        return x * (x @ query).softmax(1 if faulty else 0)  # culprit

    return with_knobs(attend, torch.randn(8, 1))


@fault("no-gradient", "knobs.a")
def router_whose_probabilities_are_dropped(faulty):
    def route(x, _, router, experts):
        share, choice = (x @ router).softmax(-1).topk(1)  # culprit
        return x + experts[choice[:, 0]] * (1 if faulty else share)

    return with_knobs(route, torch.randn(8, 4), torch.randn(4, 8))


@fault("no-gradient", "knobs.a")
def threshold_that_only_selects_data(faulty):
    def gate(x, _, low):
        return torch.where((x > low) & (x < 2), x, 0) if faulty else x - low  # culprit

    return with_knobs(gate, torch.zeros(8))


@fault("no-gradient", "auxiliary.weight")
def auxiliary_loss_that_is_only_logged(faulty):
    model = nn.ModuleDict({"body": mlp(), "auxiliary": nn.Linear(3, 3)})
    optimizer = adam(model)
    for x, y in batches(5):
        optimizer.zero_grad()
        task = F.cross_entropy(logits := model.body(x), y)
        auxiliary = F.cross_entropy(model.auxiliary(logits), y)
        (task if faulty else task + auxiliary).backward()  # culprit
        optimizer.step()
        auxiliary.item()
    return model


@pytest.mark.parametrize(
    "use", [lambda x, _, a: x + 0 * a.sum(), lambda x, _, a: (a.argmax(), a.norm().item(), x)[2]]
)
def test_a_weight_that_is_left_out_on_purpose_is_a_note(use):
    report = watched(with_knobs, use, torch.ones(8))
    assert [(f.rule, f.severity) for f in report.findings] == [("no-gradient", "note")]


def test_the_warning_is_withdrawn_when_a_gradient_comes():
    def opens_late(x, step, knob):
        return x * knob.clamp(max=step / 10)

    assert watched(lambda: with_knobs(opens_late, torch.ones(8), steps=20)).findings == ()


# Ties


def tied(change, *, ties_again=False):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight  # culprit
    change(model)
    if ties_again:
        model[1].weight = model[0].weight
    optimizer = sgd(model)
    for tokens in torch.randint(9, (3, 8)):
        train_step(model, optimizer, (tokens, tokens))
    return model


def grow_the_vocabulary(model):
    model[0], model[1] = nn.Embedding(12, 4), nn.Linear(4, 12, bias=False)  # culprit


def assign_pretrained_vectors(model):
    model[0].weight = nn.Parameter(torch.randn(9, 4))  # culprit


def copy_each_layer(model):
    model[0], model[1] = map(copy.deepcopy, model)  # culprit


def cast_behind_the_modules_back(model):
    for layer in model:
        layer._parameters["weight"] = nn.Parameter(layer.weight.double())


@pytest.mark.parametrize(
    "change",
    [grow_the_vocabulary, assign_pretrained_vectors, copy_each_layer, cast_behind_the_modules_back],
)
def test_a_tie_that_comes_undone_is_found(change):
    check_pair(lambda faulty: tied(change, ties_again=not faulty), "untied", "1.weight")


def untie_on_purpose(model):
    model[1].weight = nn.Parameter(model[1].weight.clone())


def put_on_another_head(model):
    model[1] = nn.Linear(4, 20)


@pytest.mark.parametrize("change", [untie_on_purpose, put_on_another_head])
def test_a_tie_may_be_given_up(change):
    assert watched(tied, change).findings == ()


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_and_its_repair_is_clean(name):
    check_pair(*FAULTS[name])


def test_coverage_counts_a_weight_that_no_optimizer_holds():
    def train():
        model = mlp()
        optimizer = sgd(model[0])
        for batch in batches(5):
            model.zero_grad()
            train_step(model, optimizer, batch)
        return model

    report = watched(train)
    assert (report.coverage["update"], report.unproved["update"]) == (0.5, ("2.bias", "2.weight"))


def test_a_link_that_was_never_checked_is_listed_at_zero():
    def train():
        model = mlp()
        for batch in batches(2):
            loss_of(model, batch).backward()
        return model

    coverage = watched(train).coverage
    assert coverage == {"log": 0, "gradient": 1, "optimizer": 0, "update": 0, "weights": 0}
