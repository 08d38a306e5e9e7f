"""`watch`: the loop's audit as a context manager."""

import gc
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import replace
from types import TracebackType
from typing import Self

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from phantomgrad import _audit, _settings
from phantomgrad._errors import InputError
from phantomgrad._options import Options
from phantomgrad._report.merge import merge
from phantomgrad._report.model import Finding, Report
from phantomgrad._report.terminal import print_finding
from phantomgrad._torch import distributed, loop_events, loop_patches
from phantomgrad._watch import names
from phantomgrad._watch.monitor import Monitor


class Watcher:
    """What `watch` returns. Its `report` may be read during the loop and after it."""

    def __init__(
        self,
        model: "_audit.Model | None",
        options: Options,
        settings: _settings.Settings,
        *,
        is_quiet: bool = False,
    ) -> None:
        # A watch must not be what keeps a model alive.
        self._module = weakref.ref(model) if isinstance(model, Module) else lambda: None
        self._named = {} if isinstance(model, Module) else _named(model)
        self._options, self._settings, self._is_quiet = options, settings, is_quiet
        self._monitor: Monitor | None = None
        self._outer: Monitor | None = None
        self._report = merge([])

    @property
    def report(self) -> Report:
        """All that has been found so far."""
        return self._settings.apply(
            merge([self._monitor.report()]) if self._monitor else self._report
        )

    def __enter__(self) -> Self:
        if self._monitor is not None:
            raise InputError("This watch is already running. Call `watch` again for another.")
        outer = loop_patches.current()
        self._outer = outer if isinstance(outer, Monitor) else None
        if self._outer is not None:
            self._outer.suspend()
        # Under `phantomgrad run` the command prints the findings, once.
        announce = _ignore if self._outer or self._is_quiet else _announce
        monitor = Monitor(self._options, self._settings, announce)
        if (module := self._module()) is not None:
            monitor.run.parameters.note_model(module)
        named = self._named if module is None else _named(module)
        for name, tensor in named.items():
            tracked = monitor.run.parameters.of(tensor)
            tracked.name, tracked.in_module, tracked.is_parameter = name, True, True
        for optimizer in _optimizers(named):
            monitor.run.optimizers.of(optimizer)
        if distributed.has_process_group():
            for wrapper in names.instances(DistributedDataParallel):
                monitor.notify(loop_events.Replicated(wrapper))
        self._monitor = monitor
        monitor.open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._monitor is not None
        self._monitor.close()
        self._report, self._monitor = merge([self._monitor.report()]), None
        if self._outer is not None:
            self._outer.inner.append(self._report)
            self._outer = None


def watch(
    model: "_audit.Model | None" = None,
    *,
    every: int | None = None,
    stop: bool = False,
    strict: bool = False,
    config: str | os.PathLike[str] | None = None,
    allow: Iterable[str] = (),
) -> Watcher:
    """Follow any training loop from its loss to its next step's weights, without changing it.

    `model` gives parameters their names; whatever else is trained is watched too. `every=N` audits
    every Nth step in full, in place of a time budget. With `stop`, the first error raises
    `RuntimeError` before its step is applied. `strict`, `config` and `allow` are as for `audit`.
    Errors and warnings are printed to standard error as they are found.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with watch(model) as watcher:
    ...     for x in torch.randn(5, 8, 4):
    ...         optimizer.zero_grad()
    ...         model(x).square().mean().backward()
    ...         optimizer.step()
    >>> watcher.report.ok, watcher.report.timeline.watched
    (True, 5)
    """
    settings = _settings.load(config, allow=allow)
    settings = replace(settings, strict=strict or settings.strict)
    return Watcher(model, Options(every=every, stop=stop), settings)


def _named(model: "_audit.Model | None") -> dict[str, Tensor]:
    if model is None:
        return {}
    return names.of_module(model) if isinstance(model, Module) else _audit._trainable(model)


def _optimizers(named: dict[str, Tensor]) -> list[Optimizer]:
    """The optimizers that exist, without those that only a cycle of garbage keeps."""
    ours = {id(tensor) for tensor in named.values()}
    found = [o for o in names.instances(Optimizer) if vars(o).get("param_groups")]
    if all(any(id(t) in ours for g in o.param_groups for t in g["params"]) for o in found):
        return found
    del found
    gc.collect()
    return [o for o in names.instances(Optimizer) if vars(o).get("param_groups")]


def _announce(finding: Finding) -> None:
    if finding.is_alarm:
        print_finding(finding, sys.stderr)


def _ignore(finding: Finding) -> None:
    pass
