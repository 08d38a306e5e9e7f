"""A rank that cannot take part leaves the link unchecked, and the job as it would have been."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import engines, programs
from ranks.jobs import Job, alarms, watching, weights_after

import phantomgrad as pg
from phantomgrad._errors import InputError
from phantomgrad._ranks import adjoint, channel, joint


def impatient():
    os.environ[channel.LIMIT] = "0.5"


@contextlib.contextmanager
def replaced(owner, name, make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, make(getattr(owner, name)))
        yield


def only_the_first_is_watched(rank, train):
    impatient()
    return (None, weights_after(rank, train)) if rank else watching(rank, train)


def the_second_lags(rank, train, owner, name):
    def late(real):
        return lambda *arguments: (time.sleep(1.2 * rank), real(*arguments))[1]

    impatient()
    with replaced(owner, name, late):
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
    impatient()
    die = replaced(adjoint.TruePass, "run", lambda real: (lambda *_: os._exit(1)) if rank else real)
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
        (the_second_lags, programs.tensor_parallel, (adjoint.TruePass, "run"), "silent for 0.5 s"),
        (the_second_has_no_memory, programs.tensor_parallel, (), "on rank 1"),
        (the_second_runs_out_half_way, programs.tensor_parallel, (), "ran out of memory"),
    ],
)
def test_the_job_goes_on_to_the_same_weights(two, trouble, train, where, words):
    reports, weights = zip(*two.run(trouble, train, *where), strict=True)
    assert_unchecked(reports[0], words)
    assert list(weights) == two.run(weights_after, train)


def test_a_rank_that_dies_in_an_audit_is_not_waited_for():
    with Job(2) as job:
        assert_unchecked(job.run(the_second_dies)[0], "rank 1")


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
    with pytest.raises(InputError, match="positive number of seconds"):
        channel.time_limit()
