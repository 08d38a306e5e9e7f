"""A rank that cannot take part leaves the link unchecked, and the job as it would have been."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from ranks import engines, programs
from ranks.jobs import alarms, watching, weights_after

import phantomgrad as pg
from phantomgrad._errors import InputError
from phantomgrad._ranks import adjoint, channel, joint


def impatient():
    """For a rank that waits in vain. Ranks that are to meet need longer on a busy machine."""
    os.environ[channel.LIMIT] = "0.25"


def impatient_in_the_true_pass(real):
    def run(reverse, *arguments):
        reverse._channel._seconds = 0.25
        return real(reverse, *arguments)

    return run


@contextlib.contextmanager
def replaced(owner, name, make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, make(getattr(owner, name)))
        yield


def only_the_first_is_watched(rank, train):
    impatient()
    return (None, weights_after(rank, train)) if rank else watching(rank, train)


def the_second_lags(rank, train, owner, name):
    """It does not go on until the first has given up."""
    store = dist.distributed_c10d._get_default_store()

    def late(real):
        return lambda *arguments: (store.wait(["given up"]), real(*arguments))[1]

    def telling(real):
        return lambda *arguments: (real(*arguments), store.set("given up", ""))[0]

    if owner is joint.JointAudit:
        impatient()
    with contextlib.ExitStack() as patches:
        if rank == 0:
            patches.enter_context(replaced(joint.JointAudit, "close", telling))
            patches.enter_context(replaced(adjoint.TruePass, "run", impatient_in_the_true_pass))
        else:
            patches.enter_context(replaced(owner, name, late))
        return watching(rank, train)


def the_second_has_no_memory(rank, train):
    if rank:
        os.environ["PHANTOMGRAD_MEMORY_MB"] = "0"
    return watching(rank, train)


def the_second_runs_out_half_way(rank, train):
    def refuse(*_):
        raise torch.OutOfMemoryError

    with replaced(adjoint.TruePass, "_step_back", lambda real: refuse if rank else real):
        return watching(rank, train)


def the_second_dies(rank):
    def dying(_real):
        return lambda *_: os._exit(1)

    die = replaced(adjoint.TruePass, "run", dying if rank else impatient_in_the_true_pass)
    with die, pg.watch() as watcher, pytest.raises(RuntimeError, match=r"closed|reset"):
        programs.tensor_parallel(rank)  # The job's own next collective fails, as it would anyway.
    return watcher.report


def assert_unchecked(report, words):
    assert alarms(report) == []
    assert report.coverage["ranks"] == 0
    assert any(words in item.reason for item in report.unchecked), report.unchecked


@pytest.mark.parametrize(
    ("trouble", "train", "where", "words"),
    [
        (only_the_first_is_watched, programs.tensor_parallel, (), "rank 1 did not reach the audit"),
        (only_the_first_is_watched, engines.fsdp2, (), "rank 1 did not reach the audit"),
        (the_second_lags, programs.pipeline, (joint.JointAudit, "before_step"), "did not reach"),
        (the_second_lags, programs.tensor_parallel, (adjoint.TruePass, "run"), "silent for 0.25 s"),
        (the_second_has_no_memory, programs.tensor_parallel, (), "on rank 1"),
        (the_second_runs_out_half_way, programs.tensor_parallel, (), "ran out of memory"),
    ],
)
def test_the_job_goes_on_to_the_same_weights(two, trouble, train, where, words):
    reports, weights = zip(*two.run(trouble, train, *where), strict=True)
    assert_unchecked(reports[0], words)
    assert list(weights) == two.run(weights_after, train)


def test_a_rank_that_dies_in_an_audit_is_not_waited_for(two):
    assert_unchecked(two.run(the_second_dies)[0], "rank 1")


def with_a_phantom_and_one_watched(rank):
    impatient()
    return watching(rank, engines.fsdp2, "phantom")[0] if rank == 0 else engines.fsdp2(1) and None


def test_a_sharded_model_is_still_audited_on_the_one_rank_that_is_watched(two):
    assert alarms(two.run(with_a_phantom_and_one_watched)[0]) == [("rounding", "phantom")]


def limit_beside_an_impatient_group(rank):
    dist.new_group(timeout=dist.distributed_c10d.timedelta(seconds=8))
    return channel.time_limit()


def test_no_wait_is_long_enough_to_time_the_jobs_own_collectives_out(two):
    assert two.run(limit_beside_an_impatient_group) == [2, 2]


@pytest.mark.parametrize("text", ["soon", "0", "inf"])
def test_a_bad_time_limit_is_named(monkeypatch, text):
    monkeypatch.setenv(channel.LIMIT, text)
    with pytest.raises(InputError, match="positive number of seconds"), pg.watch():
        pass
