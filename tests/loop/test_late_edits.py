"""Edits to a gradient in one step of a loop that has long been routine, and their honest twins.

Each edit is a function of the parameters and of `on`, which is true in one late step only.
"""

import gc

import pytest
import torch
from loop.loops import alarms, batches, loss_of, mlp, sgd, source, watched

from phantomgrad._watch import snapshots

LATE = 25
FAULTS, HONEST = [], []


def fault(edit):
    FAULTS.append(edit)
    return edit


def honest(edit):
    HONEST.append(edit)
    return edit


@fault
def sign_that_flips(parameters, on):
    for p in parameters:
        p.grad.mul_(-1 if on else 1)  # culprit


@fault
def noise_whose_size_was_zero(parameters, on):
    for p in parameters:
        p.grad.data.add_(torch.randn_like(p), alpha=float(on))  # culprit


@fault
def written_through_numpy(parameters, on):
    parameters[1].grad.numpy()[:4] += on  # culprit


@fault
def replaced_by_its_sign(parameters, on):
    for p in parameters:
        p.grad = torch.where(torch.tensor(on), p.grad.sign(), p.grad)  # culprit


@fault
def taken_by_a_routine_line_and_written_by_a_new_one(parameters, on):
    gradient = parameters[2].grad  # culprit
    if on:
        gradient.data.neg_()


@fault
def multiplied_by_zero(parameters, on):
    for p in parameters:
        p.grad *= not on  # culprit


@fault
def one_of_two_accesses_on_a_line(parameters, on):
    for p in parameters:
        _ = p.grad.data.neg_() if on else p.grad.norm()  # culprit


@fault
def written_by_a_new_line_through_its_storage(parameters, on):
    if on:
        parameters[3].grad.untyped_storage().fill_(1)  # culprit


@fault
def swapped_between_parameters(parameters, on):
    if on:
        parameters[0].grad = parameters[0].grad.flip(0)  # culprit


@fault
def dropped_by_del(parameters, on):
    if on:
        del parameters[0].grad  # culprit


@fault
def written_under_its_other_name(parameters, on):
    if on:
        parameters[0]._grad.neg_()  # culprit


@honest
def norm_logged(parameters, _on):
    sum(p.grad.norm() for p in parameters if p.grad is not None)


@honest
def clipping_that_bites_late(parameters, on):
    norm = torch.stack([p.grad.norm() for p in parameters]).norm()
    for p in parameters:
        p.grad.mul_(((0.01 if on else 100) / norm).clamp(max=1))


@honest
def clamping_that_bites_late(parameters, on):
    for p in parameters:
        p.grad.clamp_(-0.01 if on else -100, 0.01 if on else 100)


@honest
def logged_and_then_clipped_by_torch(parameters, on):
    norm_logged(parameters, on)
    torch.nn.utils.clip_grad_norm_(parameters, 0.01 if on else 100)
    torch.nn.utils.clip_grad_value_(parameters, 0.001 if on else 100)


@honest
def decay_that_begins_late(parameters, on):
    for p in parameters:
        p.grad.add_(p.data, alpha=0.1 * on)


@honest
def negated_and_restored(parameters, on):
    for p in parameters:
        p.grad.mul_(-1 if on else 1).mul_(-1 if on else 1)


def train(after_backward=None, before_backward=None, after_step=None, prepare=None):
    model, now = mlp(), [False]
    optimizer, parameters = sgd(model), list(model.parameters())
    if prepare:
        prepare(model, lambda: now[0])
    for step, batch in enumerate(batches(LATE + 4)):
        now[0] = step == LATE
        optimizer.zero_grad()
        before_backward and before_backward(parameters, now[0])
        loss_of(model, batch).backward()
        after_backward and after_backward(parameters, now[0])
        optimizer.step()
        after_step and after_step(parameters, now[0])
    return model


def assert_found(report, rule="gradient-edit"):
    found = [(f.rule, f.step, "# culprit" in source(f)) for f in alarms(report)]
    assert found == [(rule, LATE, True)], str(report)


def assert_clean(report):
    assert (report.ok, report.complete) == (True, True), str(report)


@pytest.mark.parametrize("edit", FAULTS, ids=lambda edit: edit.__name__)
def test_an_edit_in_one_late_step_is_found_at_its_line(edit):
    assert_found(watched(train, edit))


@pytest.mark.parametrize("edit", HONEST, ids=lambda edit: edit.__name__)
def test_ordinary_practice_that_acts_in_one_late_step_is_clean(edit):
    assert_clean(watched(train, edit))


def test_on_an_accelerator_the_edit_is_reported_later_with_its_step(monkeypatch):
    monkeypatch.setattr(snapshots, "is_free", lambda _: False)
    assert_found(watched(train, sign_that_flips))


def test_a_gradient_that_a_routine_line_enlarges_is_unchecked():
    def enlarge(parameters, on):
        parameters[0].grad *= 50 if on else 1

    report = watched(train, enlarge)
    assert [(entry.step, "larger" in entry.reason) for entry in report.unchecked] == [(LATE, True)]


def test_a_routine_line_that_seeds_the_gradient_is_found():
    def seed(parameters, on):
        for p in parameters:
            p.grad = torch.full_like(p, 0.5 * on)  # culprit

    assert_found(watched(train, None, seed))


def test_what_is_done_to_a_gradient_after_its_step_is_no_edit():
    assert_clean(watched(train, None, None, sign_that_flips))
    assert_clean(watched(train, None, None, multiplied_by_zero))


def after_accumulation(model, is_on):
    def hook(weight):
        weight.grad.data.mul_(-1 if is_on() else 1)  # culprit

    model[0].weight.register_post_accumulate_grad_hook(hook)


def through_data(model, is_on):
    def hook(gradient):
        gradient.data.mul_(-1 if is_on() else 1)

    model[0].bias.register_hook(hook)  # culprit


def in_place(model, is_on):
    model[0].bias.register_hook(lambda g: g.neg_() if is_on() else None)  # culprit


def before_a_node(model, is_on):
    def attach(_module, _inputs, output):
        output.grad_fn.register_prehook(lambda g: (-g[0],) if is_on() else None)  # culprit

    model[1].register_forward_hook(attach)


def after_a_node(model, is_on):
    def attach(_module, _inputs, output):
        output.grad_fn.register_hook(lambda g, _: (-g[0],) if is_on() else None)  # culprit

    model[1].register_forward_hook(attach)


@pytest.mark.parametrize(
    "prepare", [after_accumulation, through_data, in_place, before_a_node, after_a_node]
)
def test_a_hook_that_acts_in_one_late_step_is_found(prepare):
    rule = "gradient-edit" if prepare is after_accumulation else "gradient-hook"
    assert_found(watched(train, None, None, None, prepare), rule)
    assert_clean(watched(train, None, None, None, lambda model, _: prepare(model, lambda: False)))


@pytest.mark.parametrize("is_free", [True, False], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("place", [0, 3], ids=["first", "last"])
def test_a_nan_is_found_although_the_model_has_gone_by_the_end(monkeypatch, is_free, place):
    def main():
        model = mlp()
        optimizer, weight = sgd(model), list(model.parameters())[place]
        for step, batch in enumerate(batches(LATE + 4)):
            optimizer.zero_grad()
            (loss_of(model, batch) + (weight.square().sum() * (step != LATE)).sqrt()).backward()
            optimizer.step()

    monkeypatch.setattr(snapshots, "is_free", lambda _: is_free)
    (finding,) = alarms(watched(lambda: main() or gc.collect() * []))
    assert finding.rule == "nan-gradient"
    assert finding.step in (LATE, LATE + 1)


@pytest.mark.parametrize("closure", [None, lambda: None], ids=["plain", "closure"])
def test_networks_that_are_frozen_in_turn_are_both_followed(closure):
    def toggled(edit):
        networks = mlp(8, 8), mlp()
        optimizers = [torch.optim.Adam(network.parameters()) for network in networks]
        for step, batch in enumerate(batches(LATE + 4)):
            for own, optimizer in enumerate(optimizers):
                networks[1 - own].requires_grad_(False)
                loss_of(torch.nn.Sequential(*networks), batch).backward()
                edit(list(networks[own].parameters()), step == LATE and own == 0)
                optimizer.step(closure)
                optimizer.zero_grad()
                networks[1 - own].requires_grad_(True)
        return torch.nn.ModuleList(networks)

    assert_clean(watched(toggled, norm_logged))
    assert_found(watched(toggled, sign_that_flips))


def test_statements_that_share_a_line_are_told_apart():
    def main(edit):
        model = mlp()
        optimizer, weights = sgd(model), list(model.parameters())

        def late(step):
            if step == LATE:
                edit(weights, True)

        for step, batch in enumerate(batches(LATE + 4)):
            loss_of(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1); late(step); optimizer.step(); optimizer.zero_grad()  # noqa: E501, E702 # fmt: skip
        return model

    assert_clean(watched(main, norm_logged))
    assert_found(watched(main, sign_that_flips))
