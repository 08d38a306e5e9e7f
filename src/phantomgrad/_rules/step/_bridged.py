"""Code may carry a gradient across a break by hand, with backward passes of its own.

Gradient caching computes embeddings without a graph, and a hook on the loss then backpropagates
them chunk by chunk. If what arrives at the weights is what autograd would give without the breaks,
they cost nothing, and the step is judged as if they were not there.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from phantomgrad._report.model import Report
from phantomgrad._rules.step._audit import Audit


def across_breaks(audit: Audit, examine: Callable[[Audit], Report]) -> Report:
    """`examine(audit)`, or the same without breaks if only that explains the real gradient."""
    report = examine(audit)
    cut_off = {name for f in report.findings if f.rule == "stop-gradient" for name in f.params}
    is_unexplained = not (_explains_the_gradient(report) or cut_off.isdisjoint(audit.gradient))
    # A pass that reaches no weight may fill a cache, which later passes carry on.
    is_head = bool(cut_off) and not audit.gradient
    if not (is_unexplained or is_head):
        return report
    with _breaks_closed(audit):
        bridged = examine(replace(audit))
    if is_head:
        beyond = (finding for finding in bridged.findings if finding.rule == "rounding")
        return replace(report, findings=(*beyond, *report.findings))
    return bridged if _explains_the_gradient(bridged) else report


def _explains_the_gradient(report: Report) -> bool:
    return report.complete and all(finding.rule != "recompute" for finding in report.findings)


@contextlib.contextmanager
def _breaks_closed(audit: Audit) -> Iterator[None]:
    broken = [v for entry in audit.entries for v in entry.results if v.live and not v.tracked]
    try:
        for value in broken:
            value.tracked = True
        yield
    finally:
        for value in broken:
            value.tracked = False
