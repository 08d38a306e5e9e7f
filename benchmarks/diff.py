"""Time and memory of `phantomgrad diff` on a pair of large checkpoints, beside reading them.

Each checkpoint is one tensor of 5 GB (or `--gigabytes`), with a 32 x 32 two-level block planted in
the tuned one, which every timed run must find. Each side runs in a process of its own, whose
clock and memory start after the imports. Ratios are of wall time: `diff` uses up to four threads,
and the reads one. Needs Linux, and twice the size on disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open

from phantomgrad._diff.checkpoint import open_checkpoint
from phantomgrad._diff.compare import compare

WIDTH, BAND = 8192, 1024
BLOCK = ((500, 532), (3003, 3035))
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}


def write_pair(paths: list[Path], code: str, gigabytes: float) -> None:
    dtype = DTYPES[code]
    bands = max(round(gigabytes * 1e9 / (BAND * WIDTH * dtype.itemsize)), 1)
    size = bands * BAND * WIDTH * dtype.itemsize
    entry = {"dtype": code, "shape": [bands * BAND, WIDTH], "data_offsets": [0, size]}
    header = json.dumps({"weight": entry}).encode().ljust(248)
    torch.manual_seed(0)
    with paths[0].open("wb") as base_file, paths[1].open("wb") as tuned_file:
        for file in (base_file, tuned_file):
            file.write(len(header).to_bytes(8, "little") + header)
        bases = torch.randn(5, BAND, WIDTH) * 0.02
        stock = [x.to(dtype) for x in (bases, bases + torch.randn_like(bases) * 0.001)]
        for band in range(bands):
            base, tuned = (values[band % len(bases)].clone() for values in stock)
            if band == 0:
                tuned[slice(*BLOCK[0]), slice(*BLOCK[1])] = torch.randn(32, 32).sign() * 0.02
            for file, values in ((base_file, base), (tuned_file, tuned)):
                file.write(values.view(torch.uint8).numpy())
    os.sync()


def read_bytes(paths: list[Path]) -> None:
    """The fastest read there is: every byte into one small buffer, and nothing done with it."""
    buffer = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def read_slices(paths: list[Path]) -> None:
    """The usual read: the values into memory with the safetensors library, a slice at a time."""
    for path in paths:
        with safe_open(path, "pt") as file:
            weight = file.get_slice("weight")
            for top in range(0, weight.get_shape()[0], 64):
                weight[top : top + 64].clone()


def diff(paths: list[Path]) -> None:
    base, tuned = (open_checkpoint(str(path)) for path in paths)
    report = compare(base, [tuned], None)
    boxes = [finding.affected[0].box for finding in report.findings]
    if boxes != [BLOCK] or not report.complete:
        sys.exit(f"diff should find the planted block alone, and check everything:\n{report}")


SIDES = {side.__name__: side for side in (read_bytes, read_slices, diff)}


def counter(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure_here(side: str, paths: list[Path], *, cold: bool) -> None:
    # The system may have dropped the files from its cache since the last run.
    if cold:
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    else:
        read_bytes(paths)
    memory, fetched = counter("status", "VmRSS"), counter("io", "read_bytes")
    cpu, wall = time.process_time(), time.perf_counter()
    SIDES[side](paths)
    result = {
        "cpu": time.process_time() - cpu,
        "wall": time.perf_counter() - wall,
        "memory": (counter("status", "VmHWM") - memory) * 1024,
        "disk": (counter("io", "read_bytes") - fetched) / sum(p.stat().st_size for p in paths),
    }
    print(json.dumps(result))


def measure(side: str, paths: list[Path], *, cold: bool) -> dict[str, float]:
    command = [sys.executable, __file__, "--side", side, *map(str, paths), *["--cold"] * cold]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment))


def report(code: str, paths: list[Path]) -> None:
    for cache, rounds in (("page cache", 5), ("disk", 1)):
        runs = [
            {side: measure(side, paths, cold=cache == "disk") for side in SIDES}
            for _ in range(rounds)
        ]
        wall, cpu = (statistics.median(run["diff"][c] for run in runs) for c in ("wall", "cpu"))
        peak = max(run["diff"]["memory"] for run in runs)
        print(f"{code} from the {cache}: diff {wall:.1f} s ({cpu:.1f} s CPU), {peak / 1e6:.0f} MB")
        shares = [result["disk"] for run in runs for result in run.values()]
        print(f"  {min(shares):.0%} to {max(shares):.0%} of the bytes came from the disk")
        for peer in ("read_bytes", "read_slices"):
            ratio = statistics.median(run["diff"]["wall"] / run[peer]["wall"] for run in runs)
            peak = max(run[peer]["memory"] for run in runs)
            print(f"  {ratio:.2f} x {peer} ({peak / 1e6:.0f} MB)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5.0, help="the size of each file")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--cold", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        measure_here(options.side[0], [Path(path) for path in options.side[1:]], cold=options.cold)
        return
    print(f"Two checkpoints of {options.gigabytes:g} GB, one tensor each")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.safetensors") for name in ("base", "tuned")]
        for code in DTYPES:
            write_pair(paths, code, options.gigabytes)
            report(code, paths)


if __name__ == "__main__":
    main()
