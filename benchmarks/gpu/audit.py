"""One audit of each workload beside its plain step, honest and with a phantom.

Usage: python benchmarks/gpu/audit.py [WORKLOAD...]

Time is wall time of the second audit, over the median of four plain steps. Memory is the
allocator's peak. Each workload has a process of its own, since some patch libraries or set flags.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import workloads

import phantomgrad as pg

LONG_STEP, MOST_STEPS, MOST_MEMORY = 0.15, 5, 1.6


def measure(work):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated(), result


def verdict(report):
    found = [finding.rule for finding in report.findings if finding.is_alarm]
    return "; ".join(found + [entry.reason for entry in report.unchecked]) or "clean"


def row(name):
    """A line of the table, and whether it is right, quick enough and small enough."""
    model, loss, steered = workloads.build(name)
    steps = [measure(lambda: (loss().backward(), model.zero_grad())) for _ in range(6)][2:]
    step, memory = statistics.median(seconds for seconds, _, _ in steps), steps[-1][1]
    phantom = verdict(pg.audit(steered, model))
    seconds, peak, report = measure(lambda: pg.audit(loss, model))
    cells = [name, f"{1e3 * step:.0f} ms", f"{memory / 2**30:.1f} GiB", f"{seconds / step:.1f}x"]
    cells += [f"{peak / memory:.2f}x", verdict(report), phantom]
    is_right = (verdict(report), phantom) == ("clean", "rounding")
    is_quick = step < LONG_STEP or seconds <= MOST_STEPS * step
    return f"| {' | '.join(cells)} |", (is_right, is_quick, peak <= MOST_MEMORY * memory)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and a build of torch for it.")
    print("| workload | step | its memory | audit, time | audit, memory | honest | phantom |")
    print("|---|--:|--:|--:|--:|---|---|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils"])
    results = []
    for name in sys.argv[1:] or workloads.WORKLOADS:
        with ProcessPoolExecutor(1, context) as process:
            try:
                line, passed = process.submit(row, name).result()
            except Exception as error:
                line, passed = f"| {name} | | | | | raised {error!r} | |", (False,) * 3
        print(line, flush=True)
        results.append(passed)
    right, quick, small = map(sum, zip(*results, strict=True))
    print(
        f"\nOf {len(results)}: {right} right, {quick} within {MOST_STEPS} steps' time (or under "
        f"{1e3 * LONG_STEP:.0f} ms a step), {small} within {MOST_MEMORY} times the memory."
    )
    sys.exit(not all(map(all, results)))


if __name__ == "__main__":
    main()
