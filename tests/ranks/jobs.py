"""Run functions on several gloo ranks over loopback, in processes that import torch only once."""

import contextlib
import faulthandler
import gc
import linecache
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import phantomgrad as pg
from phantomgrad._report.merge import merge
from phantomgrad._torch.distributed import local

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "phantomgrad._watch.monitor",
    ]
)


class Job:
    def __init__(self, size):
        self.size = size

    def __enter__(self):
        self._pipes, self._processes = [], []
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, rank, self.size), daemon=True)
            process.start()
            self._pipes.append(ours)
            self._processes.append(process)
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def run(self, function, *arguments, **options):
        """What `function(rank, ...)` returns on each rank, or None where the process has died."""
        with tempfile.TemporaryDirectory() as folder:
            for pipe in self._pipes:
                pipe.send((f"{folder}/store", function, arguments, options))
            answers = [_answer(pipe) for pipe in self._pipes]
        failures = [value for failed, value in answers if failed]
        if failures or any(failed is None for failed, _ in answers):
            self.__exit__()
            self.__enter__()
        if failures:
            raise AssertionError(max(failures, key=len))
        return [value for _, value in answers]

    def report(self, train, *arguments, **options):
        return merge([report for report, _ in self.run(watching, train, *arguments, **options)])

    def watch(self, train, *arguments, **options):
        """As `report`, and the weights must come out as they do unwatched."""
        reports, watched = zip(*self.run(watching, train, *arguments, **options), strict=True)
        assert list(watched) == self.run(weights_after, train, *arguments, **options)
        return merge(reports)


def watching(rank, train, *arguments, **options):
    with pg.watch() as watcher:
        weights = weights_after(rank, train, *arguments, **options)
    return watcher.report, weights


def weights_after(rank, train, *arguments, **options):
    torch.manual_seed(0)
    return [local(weight).tolist() for weight in train(rank, *arguments, **options).parameters()]


def alarms(report):
    """Each alarm's rule, and the comment on its line."""
    found = [finding for finding in report.findings if finding.is_alarm]
    lines = (linecache.getline(f.file or "", f.line or 0) for f in found)
    return [(f.rule, line.partition("# ")[2].strip()) for f, line in zip(found, lines, strict=True)]


def assert_proved(report):
    assert alarms(report) == [], [f.message for f in report.findings if f.is_alarm]
    assert not report.unchecked, [item.reason for item in report.unchecked]
    assert report.coverage["ranks"] == report.coverage["gradient"] == 1, report.unproved


def _answer(pipe):
    if not pipe.poll(300):
        return True, "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None, None


def _serve(pipe, rank, size):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", PHANTOMGRAD_DEBUG="1", PHANTOMGRAD_RANK_TIMEOUT="100"
    )
    warnings.simplefilter("ignore")
    faulthandler.enable(sys.__stderr__)
    torch.set_num_threads(1)
    gc.freeze()
    sys.path.append(str(Path(__file__).parents[2]))  # pytest names a test module `tests.ranks...`
    while True:
        path, function, arguments, options = pipe.recv()
        dist.init_process_group(
            "gloo", store=dist.FileStore(path, size), rank=rank, world_size=size
        )
        environment = dict(os.environ)
        try:
            answer = False, function(rank, *arguments, **options)
            with contextlib.suppress(RuntimeError):  # a rank may have died on purpose
                dist.barrier()
        except BaseException:
            answer = True, traceback.format_exc()
        os.environ.clear()
        os.environ.update(environment)
        dist.destroy_process_group()
        pipe.send(answer)
