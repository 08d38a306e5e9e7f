"""Measures that the benchmarks share."""

import gc
import os
import time

from torch.profiler import ProfilerActivity, profile

os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces each start and stop


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_bytes(work):
    """The most that the allocator held at once for `work`."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
