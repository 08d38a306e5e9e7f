"""Find the phantom in a checkpointed fine-tune, in 1.6 times the memory of the plain run.

Usage: python benchmarks/finetune.py [ARGUMENTS OF examples/finetune/train.py]

The cap is `ulimit -v`, on the address space, set from the plain run's peak. Resident memory, which
leaves out libraries that are mapped and never read, is measured too. Linux only.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = Path(__file__).parents[1] / "examples/finetune/train.py"
CAP = 1.6


def peaks(command, cap=resource.RLIM_INFINITY):
    """The exit status, and the most address space and resident memory of any of its processes."""
    process = psutil.Popen(
        [sys.executable, *command],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    most = {"VmPeak:": 0, "VmHWM:": 0}
    while process.poll() is None:
        try:
            for one in (process, *process.children(recursive=True)):
                status = Path(f"/proc/{one.pid}/status").read_text()
                for name, *rest in map(str.split, status.splitlines()):
                    if name in most:
                        most[name] = max(most[name], 1024 * int(rest[0]))
        except (OSError, psutil.Error):
            continue
        time.sleep(0.2)
    return process.returncode, *most.values()


def main():
    script = [SCRIPT, "--phantom", "--steps", "2", "--length", "128", *sys.argv[1:]]
    status, space, resident = peaks(script)
    assert status == 0, "the plain run failed"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = ["-m", "phantomgrad", "run", "--json", report, *script]
        status, audited_space, audited = peaks(command, int(CAP * space))
        found = json.loads(report.read_text("utf-8"))
    places = [f"{f['rule']} at {Path(f['file']).name}:{f['line']}" for f in found["findings"]]
    print(
        f"status {status}, {', '.join(places) or 'no finding'},"
        f" {len(found['unchecked'])} unchecked;"
        f" {audited_space / space:.2f}x the address space of {space / 2**20:,.0f} MiB,"
        f" {audited / resident:.2f}x the resident {resident / 2**20:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
