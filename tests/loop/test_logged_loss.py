"""The loss that is logged, against the one that is differentiated."""

import pytest
import torch
import torch.nn.functional as F
from loop.loops import adam, batches, check_pair, faults, loss_of, mlp, sgd, source, watched

import phantomgrad as pg

FAULTS = {}
fault = faults(FAULTS)
WAYS_OUT = {
    "item": torch.Tensor.item,
    "float": lambda x: float(x.detach()),
    "format": "{:.3f}".format,
    "print": str,
    "tolist": lambda x: torch.stack([x, 2 * x]).tolist(),
    "numpy": lambda x: x.detach().double().cpu().numpy(),
}


def penalty_of(model):
    return model[0].weight.abs().mean()


@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_dropped_term_is_found_however_the_total_leaves_torch(way):
    def train(faulty):
        optimizer = sgd(model := mlp())
        for batch in batches(5):
            optimizer.zero_grad()
            error = loss_of(model, batch)
            total = error + 0.5 * penalty_of(model)  # culprit
            (error if faulty else total).backward()
            optimizer.step()
            WAYS_OUT[way](total)
        return model

    check_pair(train, "log-mismatch", "0.weight")


def test_a_log_after_the_only_audited_step_is_seen():
    optimizer = sgd(model := mlp())
    with pg.watch(every=100) as watcher:
        for batch in batches(4):
            optimizer.zero_grad()
            error, penalty = loss_of(model, batch), penalty_of(model)
            error.backward()
            optimizer.step()
            (error + penalty).item()
    assert watcher.report.timeline.audited == (0,)
    assert [(f.rule, f.params) for f in watcher.report.findings] == [("log-mismatch", ["0.weight"])]


def accumulate(each, *, steps=5, size=3, finish=lambda total: None):
    """`each(loss, place, total)` calls backward, and gives the new running total."""
    optimizer = sgd(model := mlp())
    for _ in range(steps):
        optimizer.zero_grad()
        total = torch.zeros(())
        for place, batch in enumerate(batches(size)):
            total = each(loss_of(model, batch), place, total)
        optimizer.step()
        finish(total)
    return model


@fault("log-mismatch", "0.weight")
def term_added_to_the_log_in_python(faulty):
    optimizer, log = sgd(model := mlp()), []
    for batch in batches(5):
        optimizer.zero_grad()
        error, penalty = loss_of(model, batch), penalty_of(model)
        (error if faulty else error + 0.1 * penalty).backward()
        optimizer.step()
        log.append(error.item() + 0.1 * penalty.item())  # culprit
    return model


@fault("log-mismatch", "0.weight")
def total_of_a_dictionary_under_a_scaler(faulty):
    optimizer, scaler, running = adam(model := mlp()), torch.amp.GradScaler("cpu"), 0
    for step, batch in enumerate(batches(6)):
        optimizer.zero_grad()
        parts = {"task": loss_of(model, batch), "penalty": penalty_of(model)}
        total = torch.stack([*parts.values()]).sum()  # culprit
        scaler.scale(parts["task"] if faulty else total).backward()
        scaler.step(optimizer)
        scaler.update()
        running += total.detach()
        if step % 2:
            running.item()
    return model


@fault("log-mismatch", "0.weight")
def loop_and_framework_both_divide(faulty):
    def backward(loss):
        (loss / 3).backward()

    return accumulate(lambda loss, *_: backward(loss / 3 if faulty else loss))  # culprit


@fault("log-mismatch", "0.weight")
def framework_that_runs_the_last_microbatch_from_another_line(faulty):
    def each(loss, place, _total):
        loss = loss / 3 if faulty else loss  # culprit
        if place < 2:
            return (loss / 3).backward()
        return (loss / 3).backward()

    return accumulate(each)


@fault("log-mismatch", "0.weight")
def share_of_the_whole_step_divided_again(faulty):
    optimizer = sgd(model := mlp())
    for _ in range(4):
        optimizer.zero_grad()
        for x, y in batches(3):
            share = F.cross_entropy(model(x), y, reduction="sum") / 48
            (share / 3 if faulty else share).backward()  # culprit
        optimizer.step()
    return model


@fault("log-mismatch", "0.weight")
def microbatches_divided_by_their_place(faulty):
    def each(loss, place, total):
        (loss / (place + 1 if faulty else 3)).backward()  # culprit
        return total + loss.detach() / 3

    return accumulate(each, finish=float)


@fault("log-mismatch", "0.weight")
def last_microbatch_alone_is_divided_and_python_sums_the_log(faulty):
    def each(loss, place, total):
        (loss / 3 if place == 2 or not faulty else loss).backward()  # culprit
        total += loss.item()
        return total

    return accumulate(each)


def with_two_terms(each, *, steps=4, finish=lambda kept: None):
    """`each(task, penalty)` calls backward, and gives something to keep until the end."""
    optimizer, kept = sgd(model := mlp()), []
    for batch in batches(steps):
        optimizer.zero_grad()
        kept.append(each(loss_of(model, batch), penalty_of(model)))
        optimizer.step()
    finish(kept)
    return model


@fault("log-mismatch", "0.weight")
def total_that_is_read_only_when_the_epoch_ends(faulty):
    def each(task, penalty):
        total = task + 0.1 * penalty  # culprit
        (task if faulty else total).backward()
        return total.detach()

    return with_two_terms(each, steps=8, finish=lambda kept: sum(kept).item())


@fault("log-mismatch", "0.weight")
def total_that_python_sums_from_a_list(faulty):
    def each(*parts):
        (parts[0] if faulty else sum(parts)).backward()
        return sum(part.item() for part in parts)  # culprit

    return with_two_terms(each)


@fault("log-mismatch", "0.weight")
def bonus_with_the_other_sign(faulty):
    def each(task, bonus):
        (task + (0.1 if faulty else -0.1) * bonus).backward()  # culprit
        return (task - 0.1 * bonus).item()

    return with_two_terms(each)


@fault("log-mismatch", "0.weight")
def part_differentiated_before_its_total(faulty):
    def each(task, penalty):
        penalty.backward(retain_graph=True)
        (task + penalty if faulty else task).backward()  # culprit
        return (task + penalty).item()

    return with_two_terms(each)


@fault("log-mismatch", "0.weight")
def backward_outside_the_inner_loop(faulty):
    def each(loss, place, total):
        if place == 2 or not faulty:
            loss.backward()  # culprit
        return total + loss.detach()

    return accumulate(each, finish=float)


@fault("log-mismatch", "0.weight")
def backward_only_where_the_window_ends(faulty):
    def each(loss, place, _total):
        share = loss / 3
        if place == 2 or not faulty:
            share.backward()  # culprit
        return share.item()

    return accumulate(each)


@fault("log-mismatch", "0.weight")
def term_that_joins_only_the_log_after_a_warm_up(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(12)):
        optimizer.zero_grad()
        task = loss_of(model, batch)
        total = task + 0.1 * penalty_of(model) if step > 7 else task  # culprit
        (task if faulty else total).backward()
        optimizer.step()
        total.item()
    return model


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_and_its_repair_is_clean(name):
    check_pair(*FAULTS[name])


def moving_average():
    def each(loss, _place, total):
        (loss / 3).backward()
        return 0.9 * total + 0.1 * loss.detach()

    return accumulate(each, finish=float)


def division_undone_for_the_log():
    def each(loss, _place, total):
        (loss := loss / 3).backward()
        return total + 3 * loss.item()

    return accumulate(each)


def mean_of_two_losses_in_two_microbatches():
    return accumulate(lambda loss, *_: ((loss + loss.square()) / 2 / 2).backward(), size=2)


def parts_metrics_and_a_validation_gap():
    optimizer = sgd(model := mlp())
    for batch, other in zip(batches(5), batches(5), strict=True):
        optimizer.zero_grad()
        task, penalty = loss_of(model, batch), penalty_of(model)
        (loss := task + 0.1 * penalty).backward()
        optimizer.step()
        with torch.no_grad():
            monitored = loss + model[2].weight.norm()
        gap = loss - loss_of(model, other)
        for number in (task, task.exp(), 16 * loss, task + penalty, monitored, gap):
            number.item()
    return model


def two_losses_trained_in_turn_and_logged_together():
    first, second = mlp(), mlp()
    optimizers = [sgd(first), sgd(second)]
    for step, batch in enumerate(batches(8)):
        losses = [loss_of(first, batch), loss_of(second, batch)]
        for loss, optimizer in list(zip(losses, optimizers, strict=True))[: 1 + step % 2]:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        sum(losses).item()
    return first


def one_running_total_for_training_and_validation():
    optimizer, running = sgd(model := mlp()), 0.0
    for step, batch in enumerate(batches(8)):
        loss = loss_of(model, batch)
        if step % 2 == 0:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        running += loss.item()
    return model


def worst_of_three_candidates():
    def each(loss, place, _total):
        loss.item()
        if place == 2:
            loss.backward()

    return accumulate(each)


def sum_that_is_never_logged():
    def each(task, penalty):
        task.backward()
        return task.item(), task + penalty

    return with_two_terms(each)


@pytest.mark.parametrize(
    "train",
    [
        moving_average,
        division_undone_for_the_log,
        mean_of_two_losses_in_two_microbatches,
        parts_metrics_and_a_validation_gap,
        two_losses_trained_in_turn_and_logged_together,
        one_running_total_for_training_and_validation,
        worst_of_three_candidates,
        sum_that_is_never_logged,
    ],
)
def test_ordinary_logging_is_silent(train):
    assert watched(train).findings == ()


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_running_total_may_hold_losses_from_steps_that_were_not_traced(in_torch):
    def train():
        optimizer, running = sgd(model := mlp()), 0.0
        for batch in batches(12):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            running += loss.detach() if in_torch else loss.item()
            float(running)
        return model

    assert watched(train, every=5).findings == ()


def logging(choose):
    optimizer = sgd(model := mlp())
    for batch in batches(4):
        optimizer.zero_grad()
        task, penalty = loss_of(model, batch), penalty_of(model)
        (total := task + penalty).backward()
        optimizer.step()
        choose(task, total)
    return model


@pytest.mark.parametrize("other", [lambda a, b: a + 0.1 * b, lambda a, b: a - b])
def test_a_total_with_other_coefficients_is_a_note_and_proves_nothing(other):
    def each(task, penalty):
        (task + penalty).backward()
        return other(task, penalty).item()

    report = watched(with_two_terms, each)
    assert [(f.rule, f.severity) for f in report.findings] == [("log-mismatch", "note")]
    assert report.coverage["log"] == 0


def test_the_link_is_proved_where_every_term_is_logged():
    whole = watched(logging, lambda _, total: total.item())
    assert (whole.coverage["log"], {term.logged for term in whole.terms}) == (1, {True})

    part = watched(logging, lambda task, _: task.item())
    assert part.unproved["log"] == ("0.weight",)
    assert {"abs" in source(term) for term in part.terms if not term.logged} == {True}
    assert str(part).count("never logged") == 1

    nothing = watched(logging, lambda *_: None)
    assert (nothing.coverage["log"], {term.logged for term in nothing.terms}) == (0, {None})
    assert "No findings in what was checked" in str(nothing)
    assert "No findings (" in str(whole)
