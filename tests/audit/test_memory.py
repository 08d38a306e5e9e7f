"""Audits at a size where results are dropped and computed again, and when memory is short."""

import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from audit.kit import Net, assert_clean
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg
from phantomgrad._record import budget
from phantomgrad._step import StepAudit
from phantomgrad._tape import cache, numerics, replay


class Deep(nn.Module):
    """Checkpointed, with activations that outweigh its weights."""

    def __init__(self, layers=12, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(16),
                nn.Linear(16, 128),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(128, 16),
            )
            for _ in range(layers)
        )
        self.head = nn.Linear(16, 512)
        self.x, self.y = torch.randn(1024, 16), torch.randint(512, (1024,))

    def loss(self):
        h = self.x
        for block in self.blocks:
            h = h + checkpoint(block, h, use_reentrant=False)
        return F.cross_entropy(self.head(h), self.y)

    def steered(self):
        return self.loss() + ((2.0**30 + self.blocks[1][1].weight[5, 7]) - 2.0**30)


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    monkeypatch.setattr(budget, "SMALL", 1 << 16)
    monkeypatch.setattr(numerics, "_PIECE", 1 << 15)


def peak_of(work):
    """The most bytes that the allocator held at once, and the result."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak, result


def assert_steered(report):
    (finding,) = report.findings
    assert (finding.rule, finding.params) == ("rounding", ["blocks.1.1.weight"])
    assert finding.affected[0].box == ((5, 6), (7, 8))
    assert report.complete


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_audit_does_not_undo_checkpointing(dropout):
    model = Deep(dropout=dropout)
    plain, _ = peak_of(lambda: (model.loss().backward(), model.zero_grad()))
    honest, clean = peak_of(lambda: pg.audit(model.loss, model))
    steered, report = peak_of(lambda: pg.audit(model.steered, model))
    assert_clean(clean)
    assert_steered(report)
    assert max(honest, steered) < 1.6 * plain


def test_casts_of_frozen_weights_are_not_kept():
    model = Deep(layers=24).requires_grad_(False)
    model.blocks[0].requires_grad_()
    model.x, model.y = model.x[:8], model.y[:8]
    step = StepAudit()
    step.start()
    try:
        with torch.autocast("cpu", torch.bfloat16):
            model.loss()
        held = step.bytes_held
    finally:
        step.stop()
    assert held < sum(weight.nbytes for weight in model.parameters()) / 5


def test_noise_that_is_made_a_leaf_is_followed():
    model = Deep(layers=1)

    def loss():
        z = torch.randn_like(model.x).requires_grad_()
        (slope,) = torch.autograd.grad(model.blocks[0](z).sum(), z, create_graph=True)
        return slope.square().mean() + ((2.0**30 + model.head.bias[0]) - 2.0**30)

    report = pg.audit(loss, model)
    assert ([finding.rule for finding in report.findings], report.complete) == (["rounding"], True)


def test_less_memory_makes_the_audit_slower_and_no_weaker(monkeypatch):
    model, runs, run = Deep(layers=40), [], cache.Cache._run
    model.head, model.y = nn.Identity(), model.y % 16
    monkeypatch.setattr(cache.Cache, "_run", lambda *args: runs.append(1) or run(*args))
    assert_steered(pg.audit(model.steered, model))
    ample = len(runs)
    monkeypatch.setenv("PHANTOMGRAD_MEMORY_MB", "2.5")
    assert_steered(pg.audit(model.steered, model))
    assert len(runs) - ample > ample


def test_audit_gives_up_when_one_operation_does_not_fit(monkeypatch):
    monkeypatch.setenv("PHANTOMGRAD_MEMORY_MB", "2")
    model = Deep(layers=2)
    report = pg.audit(model.steered, model)
    assert "`_log_softmax` here would not fit in 2 MiB" in report.unchecked[0].reason
    assert not report.ok
    with pytest.raises(AssertionError, match="Nothing was audited"):
        pg.assert_faithful(model.loss, model)


def test_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("PHANTOMGRAD_MEMORY_MB", "4GB")
    net = Net()
    with pytest.raises(pg.InputError, match="PHANTOMGRAD_MEMORY_MB is '4GB'"):
        pg.audit(net.loss, net)


@pytest.mark.parametrize(("failures", "is_audited"), [(1, True), (math.inf, False)])
def test_failed_allocation_is_retried_and_never_passes(monkeypatch, failures, is_audited):
    model, failed, run = Deep(layers=2), [], replay.run

    def short_of_memory(call, inputs, **options):
        if call.name == "gelu" and len(failed) < failures:
            failed.append(call)
            torch.empty(1 << 60, dtype=torch.uint8)
        return run(call, inputs, **options)

    monkeypatch.setattr(replay, "run", short_of_memory)
    report = pg.audit(model.steered, model)
    assert not report.ok
    if is_audited:
        assert_steered(report)
    else:
        assert [entry.reason for entry in report.unchecked] == [
            "the step was not audited: it ran out of memory"
        ]


def test_fault_of_the_auditor_is_no_pass(monkeypatch):
    monkeypatch.delenv("PHANTOMGRAD_DEBUG", raising=False)
    monkeypatch.setattr("phantomgrad._tape.terms.split", lambda _: 1 / 0)
    net = Net()
    assert not pg.audit(net.loss, net).ok
    with pg.watch(net) as watcher:
        net.loss().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert (watcher.report.ok, watcher.report.timeline.audited) == (False, ())


@pytest.mark.parametrize("small", [0, 1 << 25])
def test_memory_is_free_when_the_audit_returns(monkeypatch, small):
    monkeypatch.setattr(budget, "SMALL", small)
    model, storages = Deep(layers=2), []

    def remember(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))

    model.head.register_forward_hook(lambda module, given, result: remember(given[0]))
    model.head.weight.register_hook(remember)
    gc.collect()
    gc.disable()
    try:
        assert_steered(pg.audit(model.steered, model))
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def cgroup(root, listing, folder, files):
    (root / "proc/self").mkdir(parents=True, exist_ok=True)
    (root / "proc/self/cgroup").write_text(listing)
    (root / "sys/fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (root / "sys/fs/cgroup" / folder / f"memory.{name}").write_text(text)


def test_tightest_cgroup_above_the_process_counts(tmp_path):
    stat = "anon 500\ninactive_file 60\nactive_file 40\n"
    listing = "0::/slurm/job7/task0\n"
    cgroup(tmp_path, listing, "slurm/job7/task0", {"max": "max\n", "current": "9\n", "stat": stat})
    assert budget.free_in_cgroups(tmp_path) == math.inf
    cgroup(tmp_path, listing, "slurm/job7", {"max": "1000\n", "current": "600\n", "stat": stat})
    cgroup(tmp_path, listing, "slurm", {"max": "9000\n", "current": "600\n", "stat": stat})
    assert budget.free_in_cgroups(tmp_path) == 500


def test_cgroup_v1_in_a_container_counts(tmp_path):
    files = {"limit_in_bytes": "1000", "usage_in_bytes": "700", "stat": "total_inactive_file 50\n"}
    cgroup(tmp_path, "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n", "memory", files)
    assert budget.free_in_cgroups(tmp_path) == 350


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_limit_on_the_address_space_counts():
    script = (
        "import psutil, resource, torch; from phantomgrad._record import budget;"
        "limit = psutil.Process().memory_info().vms + 2**27;"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit));"
        "print(budget.available(torch.device('cpu')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert 2**25 < float(done.stdout) < 2**27
