"""`watch` itself: the schedule, the report, and leaving the loop and torch as they were."""

import gc
import threading
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loop.loops import alarms, batches, loss_of, mlp, phantom, sgd, source, train_step, watched
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import phantomgrad as pg
from phantomgrad._rules.loop.uneven_accumulation import UnevenAccumulation
from phantomgrad._watch import scheduler, snapshots
from phantomgrad._watch.events import BeforeStep
from phantomgrad._watch.graph import GraphWalker
from phantomgrad._watch.rule import Requests, handles


def train(steps, term=lambda step, model: 0, model=None):
    optimizer = sgd(model := model or mlp())
    for step, batch in enumerate(batches(steps)):
        optimizer.zero_grad()
        (loss_of(model, batch) + term(step, model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
    return model


def phantom_when(condition):
    return lambda step, model: phantom(model[0].weight[:2, :2]) if condition(step) else 0


def test_a_new_shape_is_audited_at_the_next_step():
    report = watched(train, 30, phantom_when(lambda step: step >= 20))
    assert [(f.rule, f.step) for f in alarms(report)] == [("rounding", 21)]
    assert report.timeline.watched == 30
    assert report.complete


def test_a_shape_that_came_and_went_is_unchecked_with_its_step():
    report = watched(train, 30, phantom_when(lambda step: step == 20))
    assert report.ok
    assert [entry.step for entry in report.unchecked] == [20]
    assert not watched(train, 30, phantom_when(lambda step: step == 20), strict=True).ok


def test_a_term_that_wakes_for_one_step_is_unchecked_with_its_step():
    report = watched(train, 30, lambda step, model: (step == 20) * phantom(model[0].weight))
    assert [(entry.step, "woke" in entry.reason) for entry in report.unchecked] == [(20, True)]


def test_a_term_that_wakes_in_a_late_microbatch_is_audited_there():
    def accumulate():
        optimizer = sgd(model := mlp())
        for index, batch in enumerate(batches(60)):
            is_awake = index > 40 and index % 4 == 3
            (loss_of(model, batch) / 4 + is_awake * phantom(model[0].weight[:2, :2])).backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert [(f.rule, f.step) for f in alarms(watched(accumulate))] == [("rounding", 11)]


def deep(steps, middle, top=lambda step, model: 0):
    """A graph that is large enough to be recognised without a walk."""
    model = nn.Sequential(mlp(8, 8), *(mlp(8, 8) for _ in range(20)), mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(steps)):
        optimizer.zero_grad()
        hidden = middle(step, model[0](x))
        for layer in model[1:]:
            hidden = layer(hidden)
        (nn.functional.cross_entropy(hidden, y) + top(step, model[0])).backward()
        optimizer.step()
    return model


def test_a_large_graph_is_seldom_walked_and_a_new_term_is_still_seen_at_once(monkeypatch):
    walks, walk = [], GraphWalker.walk
    monkeypatch.setattr(GraphWalker, "walk", lambda *given: walks.append(1) or walk(*given))
    report = watched(deep, 80, lambda _, hidden: hidden, phantom_when(lambda step: step == 70))
    assert [entry.step for entry in report.unchecked] == [70]
    assert len(walks) < 25


def test_an_operation_that_takes_anothers_place_deep_in_a_large_graph_is_seen_soon():
    report = watched(deep, 60, lambda step, hidden: hidden.sin() if step < 30 else hidden.cos())
    assert any(30 < step <= 30 + 17 for step in report.timeline.audited)


def test_every_step_is_audited_on_request():
    report = watched(train, 9, phantom_when(lambda step: step == 6), every=1)
    assert report.timeline.audited == tuple(range(9))
    assert [(f.rule, f.step) for f in alarms(report)] == [("rounding", 6)]
    assert watched(train, 9, every=4).timeline.audited == (0, 4, 8)


def test_routine_audits_fall_on_unpredictable_steps_within_their_budget(monkeypatch):
    monkeypatch.setattr(scheduler, "_RANDOM_AUDITS", scheduler.Budget(10.5, 0))
    monkeypatch.setattr(scheduler, "_FIRST", scheduler.Budget(0, 0))

    def audited():
        plan, steps = scheduler.Scheduler(every=None), []
        for step in range(1, 5000):
            if plan.audits(step, Requests()):
                steps.append(step)
                plan.charge_audit(1.0, is_complete=True)
        return steps

    first, second = audited(), audited()
    assert len(first) == len(second) == 10
    assert first != second


def test_a_term_that_hides_from_the_recorder_is_an_observer_effect():
    with pg.watch() as watcher:
        train(16, phantom_when(lambda _: _get_current_dispatch_mode() is None))
    assert [finding.rule for finding in alarms(watcher.report)] == ["observer-effect"]


@pytest.mark.parametrize(
    ("every", "applied", "text"), [(1, 20, "Every earlier"), (None, 21, "to 20")]
)
def test_stop_raises_before_the_step_is_applied(every, applied, text):
    torch.manual_seed(0)
    term, model = phantom_when(lambda step: step >= 20), mlp()
    history = []

    def remembered(step, model):
        history.append(model[0].weight.detach().clone())
        return term(step, model)

    with pytest.raises(RuntimeError, match=text), pg.watch(model, every=every, stop=True):
        train(30, remembered, model)
    assert len(history) == applied + 1
    assert torch.equal(model[0].weight, history[-1])


def test_an_accepted_error_does_not_stop(tmp_path):
    config = tmp_path / "accepted.toml"
    config.write_text(
        '[[tool.phantomgrad.accept]]\nrule = "rounding"\nmodule = "loop.loops"\nreason = "meant"\n'
    )
    report = watched(train, 4, phantom_when(lambda _: True), stop=True, config=config)
    assert [finding.accepted for finding in report.findings if finding.rule == "rounding"] == [
        "meant"
    ]


def test_a_finding_is_printed_once_as_it_is_found(capsys):
    with pg.watch() as watcher:
        train(6, phantom_when(lambda _: True))
        assert capsys.readouterr().err.count("error[rounding]") == 1
        assert not watcher.report.ok
    assert capsys.readouterr().err == ""


def test_parameters_take_the_names_that_they_are_given():
    model = mlp()
    optimizer = sgd(model)
    with pg.watch({"first": model[0].weight}) as watcher:
        for batch in batches(3):
            loss_of(model, batch).backward()
            optimizer.step()
    assert alarms(watcher.report)[0].params == ["first", "0.bias", "2.weight", "2.bias"]


def test_a_loop_with_no_backward_pass_is_not_complete():
    with pg.watch(model := mlp()) as watcher:
        model(torch.randn(2, 8))
    assert watcher.report.is_empty
    assert "no backward pass" in watcher.report.unchecked[0].reason


@pytest.mark.parametrize("every", [0, -1, 1.5, "1"])
def test_a_bad_interval_is_refused(every):
    with pytest.raises(pg.InputError, match="whole number"):
        pg.watch(mlp(), every=every)


def by_backward(w):
    phantom(w).backward()
    return w.grad


def by_autograd_grad(w):
    return torch.autograd.grad(phantom(w), w)[0]


def by_transform(w):
    return torch.func.grad(phantom)(w.detach())


@pytest.mark.parametrize("gradient", [by_backward, by_autograd_grad, by_transform])
def test_a_loop_without_an_optimizer_gets_the_one_step_rules(gradient):
    def descend():
        w = torch.zeros(3, requires_grad=True)
        for _ in range(4):
            w = (w - 0.01 * gradient(w)).detach().requires_grad_()
        return [w]

    report = watched(descend)
    assert [(f.rule, "# culprit" in source(f)) for f in alarms(report)] == [("rounding", True)]
    assert report.timeline.watched == 4
    assert any("only the one-step rules" in entry.reason for entry in report.unchecked)


def test_a_fault_in_a_check_is_unchecked_and_training_goes_on(monkeypatch):
    monkeypatch.delenv("PHANTOMGRAD_DEBUG")
    monkeypatch.setattr(UnevenAccumulation, "check", handles(BeforeStep)(lambda *_: 1 / 0))
    report = watched(train, 5, phantom_when(lambda _: True))
    assert ["ZeroDivisionError" in entry.reason for entry in report.unchecked] == [True]
    assert alarms(report)


def test_torch_is_left_as_it_was_even_by_a_crash():
    def state():
        return dict(vars(nn.Parameter)), torch.autograd._engine_run_backward, nn.Module.train

    before = state()
    with pytest.raises(ZeroDivisionError), pg.watch() as watcher:
        train(5, lambda step, _: 1 / (1 - step))
    assert state() == before
    assert _get_current_dispatch_mode() is None
    assert watcher.report.timeline.watched == 1


def test_an_audit_inside_a_watch_is_no_step():
    def audit(_step, model):
        assert pg.audit(lambda: model(torch.ones(1, 8)).square().sum(), model).ok
        return 0

    report = watched(train, 4, audit)
    assert (report.ok, report.timeline.watched) == (True, 4)


def test_a_second_thread_is_unchecked():
    with pg.watch() as watcher:
        train(4)
        thread = threading.Thread(target=train, args=(2,))
        thread.start()
        thread.join()
    assert any("thread" in entry.reason for entry in watcher.report.unchecked)


def test_no_model_is_kept_alive():
    with pg.watch():
        weight = weakref.ref(train(5)[0].weight)
        train(5)
        gc.collect()
        assert weight() is None


def test_a_deleted_model_is_freed_while_a_recording_waits_for_the_next_step():
    with pg.watch(every=1):
        model = train(3)
        with torch.no_grad():
            model(torch.randn(2, 8))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None


def test_nothing_stays_in_the_users_optimizer():
    optimizer = sgd(model := mlp())
    with pg.watch():
        train_step(model, optimizer, batches(1)[0])
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks


def test_a_warning_that_is_shown_once_is_shown_once():
    def warn(_step, _model):
        warnings.warn("once", stacklevel=1)
        return 0

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        with pg.watch(every=1):
            train(5, warn)
    assert [str(warning.message) for warning in shown].count("once") == 1


def test_coverage_names_what_was_not_proved():
    clean = watched(train, 4)
    assert [clean.coverage[link] for link in ("gradient", "optimizer", "weights")] == [1, 1, 1]
    broken = watched(train, 4, phantom_when(lambda _: True))
    assert (broken.coverage["gradient"], broken.unproved["gradient"]) == (0.75, ("0.weight",))
    assert broken.coverage["optimizer"] == 1
    assert watched(train, 1).coverage["weights"] == 0


def test_an_accepted_finding_has_no_echo(tmp_path):
    config = tmp_path / "accepted.toml"
    config.write_text(
        '[[tool.phantomgrad.accept]]\nrule = "rounding"\nmodule = "loop.loops"\nreason = "meant"\n'
    )
    assert watched(train, 6, phantom_when(lambda _: True), config=config, every=1).ok


def test_ranks_that_share_a_seed_wait_on_the_same_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "_RANDOM_AUDITS", scheduler.Budget(0, 0.01))
    picks, clock = [], SimpleNamespace(perf_counter=lambda: 0)
    monkeypatch.setattr(scheduler, "time", clock)
    for seconds in (0.9, 1.0, 2.5):
        plan = scheduler.Scheduler(every=None)
        plan.seed = b"shared"
        plan.charge_audit(seconds, is_complete=True)
        picks.append(set())
        for step in range(3, 5000):
            clock.perf_counter = lambda step=step: step
            picks[-1] |= {step} if plan.audits(step, Requests()) else set()
    assert picks[0] == picks[1] > picks[2] > set()


def test_long_preparation_is_not_recorded_and_the_first_step_still_is():
    with pg.watch() as watcher:
        for _ in range(5000):
            torch.ones(1)
        assert _get_current_dispatch_mode() is None
        train(2)
    assert watcher.report.timeline.audited[0] == 0


@pytest.fixture
def reads(monkeypatch):
    """Treat the CPU as a device, and list all that would make the host wait for it."""
    made = []

    def listed(name, real):
        return lambda *args: made.append(name) or real(*args)

    monkeypatch.setattr(snapshots, "is_free", lambda _: False)
    monkeypatch.setattr(snapshots, "to_host", listed("snapshots", snapshots.to_host))
    for name in ("item", "tolist", "__float__", "__int__", "__bool__", "cpu", "equal"):
        monkeypatch.setattr(torch.Tensor, name, listed(name, getattr(torch.Tensor, name)))
    return made


def test_a_quiet_step_reads_nothing_and_an_inspected_one_reads_once(reads, monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "inspects", lambda _, step: step in (30, 31))
    model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), mlp())
    optimizer, by_step = sgd(model), []
    with pg.watch(model) as watcher:
        for window in torch.randint(20, (40, 2, 16)):
            reads.clear()
            optimizer.zero_grad()
            for tokens in window:
                (loss_of(model, (tokens, tokens % 3)) / 2).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            by_step.append(list(reads))
    assert by_step[20:] == [["snapshots"] * (step in (30, 31)) for step in range(20, 40)]
    assert watcher.report.ok


def test_numpy_reports_errors_in_a_custom_backward_as_it_does_unwatched():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(np.geterr()["divide"])
            return grad

    model = mlp()
    optimizer = sgd(model)
    with pg.watch(model), np.errstate(divide="raise"):
        for batch in batches(8):
            optimizer.zero_grad()
            Noting.apply(loss_of(model, batch)).backward()
            optimizer.step()
    assert seen[0] == seen[-1] == "raise"
