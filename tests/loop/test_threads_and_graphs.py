"""What a GPU brings, as far as a CPU can show it: nodes from other threads, and CUDA graphs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from loop.loops import alarms, batches, loss_of, mlp, phantom, sgd, train_step, watched
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg
from phantomgrad._torch import loop_nodes, loop_patches
from phantomgrad._watch import snapshots

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def use_up_numbers(until):
    leaf = torch.ones((), requires_grad=True)
    while loop_nodes.next_number() < until:
        leaf.neg()


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_thread_whose_numbers_lag_by_one_step_makes_no_stale_weights():
    def train():
        optimizer = sgd(model := mlp())
        with ThreadPoolExecutor(1) as worker:
            for step, (x, y) in enumerate(batches(12)):
                worker.submit(use_up_numbers, 100 * step).result()
                hidden = worker.submit(model[:2], x).result()
                use_up_numbers(100 * (step + 1))
                train_step(model[2], optimizer, (hidden, y))
        return model

    assert "stale-weights" not in [f.rule for f in in_a_new_thread(lambda: watched(train)).findings]


def test_a_stale_copy_is_found_whatever_its_thread_numbered_it():
    def train():
        optimizer = sgd(model := mlp())
        ahead = loop_nodes.next_number() + 10_000
        bias = in_a_new_thread(lambda: use_up_numbers(ahead) or model[2].bias + 0)
        for x, y in batches(5):
            train_step(lambda x: model(x) + bias, optimizer, (x, y))
        return model

    found = alarms(in_a_new_thread(lambda: watched(train)))
    assert [(f.rule, f.params) for f in found] == [("stale-weights", ["2.bias"])]


def test_a_recomputed_trunk_still_counts_as_used_before_its_heads():
    def train():
        trunk, heads = mlp(8, 8), [nn.Linear(8, 3), nn.Linear(8, 3)]
        shared, first, second = map(sgd, (trunk, *heads))
        for x, y in batches():
            for optimizer in (shared, first, second):
                optimizer.zero_grad()
            x = x.clone().requires_grad_()
            loss_of(heads[0], (checkpoint(trunk, x, use_reentrant=True), y)).backward()
            first.step()
            loss_of(heads[1], (checkpoint(trunk, x, use_reentrant=True), y)).backward()
            second.step()
            shared.step()
        return trunk

    report = watched(train)
    assert report.ok, str(report)


@pytest.fixture(scope="module")
def on_stand_in():
    if torch.accelerator.is_available() or not hasattr(torch._C, "_acc"):
        pytest.skip("needs a machine without an accelerator, and a torch that can stand one in")
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "PHANTOMGRAD_DEBUG": "1"}
    command = [sys.executable, "-m", "loop.on_stand_in"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("loop", ["adamw", "accumulating", "logging", "penalised", "own_optimizer"])
def test_a_quiet_step_waits_for_nothing_and_an_inspected_one_once(on_stand_in, loop):
    assert on_stand_in[loop] == {"waits": [0, 0, 0, 1, 1, 0, 0, 1, 0, 0], "reported": []}


def test_an_edit_on_the_device_is_found_with_no_wait_of_its_own(on_stand_in):
    assert on_stand_in["edited"]["reported"] == [["gradient-edit", 21]]
    assert on_stand_in["edited"]["waits"] == on_stand_in["adamw"]["waits"]


@pytest.fixture
def graph_of(monkeypatch):
    """Capture a function in a simulated CUDA graph, whose replays run no Python that is seen."""

    class Graph:
        """A build of torch without CUDA cannot make the real class, so this borrows its methods."""

        def __getattr__(self, name):
            return getattr(torch.cuda.CUDAGraph, name).__get__(self)

    def replay(graph):
        with loop_patches.suppress_events():
            graph.work()

    def refuse(_tensor):
        raise AssertionError("the device was read during a capture")

    def capture(work):
        graph = Graph()
        graph.work = work
        graph.capture_begin()
        with monkeypatch.context() as during:
            during.setattr(snapshots, "readable", refuse)
            assert _get_current_dispatch_mode() is None
            work()
        graph.capture_end()
        return graph

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: None)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda _: None)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    return capture


def captured(graph_of, has_optimizer, term=lambda _: 0, device="cpu"):
    """Warm up, capture, replay, and end with a batch of another size that runs eagerly."""
    model = mlp().to(device)
    optimizer, batch = sgd(model, momentum=0.9), [part.to(device) for part in batches(1)[0]]

    def step(batch=batch, applies=True):
        optimizer.zero_grad(set_to_none=False)
        (loss_of(model, batch) + term(model[0].weight)).backward()
        if applies:
            optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        torch.cuda.synchronize() if device == "cuda" else None
        for _ in range(3):
            step()
    graph = graph_of(lambda: step(applies=has_optimizer))
    for _ in range(6):
        graph.replay()
        if not has_optimizer:
            optimizer.step()
    for _ in range(4):
        step([part[:5] for part in batch])
    return model


def check_captured(graph_of, has_optimizer, device):
    report = watched(captured, graph_of, has_optimizer, lambda _: 0, device, every=1)
    assert (report.ok, report.timeline.audited) == (True, (0, 1, 2)), str(report)
    assert ["CUDA graph" in entry.reason for entry in report.unchecked] == [True]
    planted = watched(captured, graph_of, has_optimizer, phantom, device)
    assert [finding.rule for finding in alarms(planted)] == ["rounding"]


@pytest.mark.parametrize("has_optimizer", [True, False], ids=["whole step", "backward alone"])
def test_warm_up_is_audited_and_replays_are_unchecked(graph_of, has_optimizer):
    check_captured(graph_of, has_optimizer, "cpu")


def test_a_graph_that_holds_no_training_changes_nothing(graph_of):
    def train():
        optimizer = sgd(model := mlp())
        graph = graph_of(torch.no_grad()(lambda: model(torch.ones(1, 8))))
        for batch in batches():
            train_step(model, optimizer, batch)
            graph.replay()
        return model

    report = watched(train)
    assert (report.ok, report.complete, report.timeline.watched) == (True, True, 12)


@cuda
@pytest.mark.parametrize("has_optimizer", [True, False], ids=["whole step", "backward alone"])
def test_a_step_in_a_real_cuda_graph_trains_as_it_does_unwatched(has_optimizer):
    def capture(work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph

    check_captured(capture, has_optimizer, "cuda")


@cuda
def test_reduce_overhead_trains_as_it_does_unwatched():
    def train(term):
        torch.compiler.reset()
        optimizer = sgd(model := mlp().cuda())
        compiled = torch.compile(model, mode="reduce-overhead")
        for x, y in batches():
            optimizer.zero_grad()
            (loss_of(compiled, (x.cuda(), y.cuda())) + term(model[0].weight)).backward()
            optimizer.step()
        return model

    report = watched(train, lambda _: 0)
    assert report.ok
    assert report.timeline.audited
    assert [finding.rule for finding in alarms(watched(train, phantom))] == ["rounding"]


@cuda
def test_a_settled_step_does_not_synchronise_a_gpu():
    optimizer = sgd(model := mlp().cuda())
    data = [(x.cuda(), y.cuda()) for x, y in batches(40)]
    with pg.watch(model) as watcher:
        try:
            for step, batch in enumerate(data):
                torch.cuda.set_sync_debug_mode("error" if step >= 20 else "default")
                train_step(model, optimizer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert watcher.report.ok
    assert watcher.report.complete
