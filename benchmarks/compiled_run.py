"""What `phantomgrad run` adds to 1,000 steps of training under Inductor, compilation aside.

The plain and the watched job run at the same time, on one thread each, so that both meet the same
load. "loop" is the CPU time from the first step to the last, audits included. "all" adds what comes
after, and the launcher's process. Neither counts the script's set-up or compilation.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 1000
MODELS = ("cnn-128", "cnn-16", "transformer", "mlp")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # glibc tunes these to the largest block freed so far, which would favour the audited side.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def build(name):
    """A model, and a function that draws a batch for it."""
    import torch
    from torch import nn

    if name.startswith("cnn"):  # the 1.6M parameters of `lab mnist`, whose batch is 128
        model = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
        )
        return model, lambda: torch.randn(int(name.removeprefix("cnn-")), 1, 28, 28)
    if name == "transformer":  # with dropout, whose other random stream costs secants
        layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
        model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Flatten(), nn.Linear(4096, 10))
        return model, lambda: torch.randint(1000, (8, 32))
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    return model, lambda: torch.randn(64, 64)


def train(name, steps):
    import torch
    from torch._dynamo import callback

    compiling = []
    callback.on_compile_start(lambda _: compiling.append(-time.process_time()))
    callback.on_compile_end(lambda _: compiling.append(time.process_time()))
    torch.manual_seed(0)
    model, batch = build(name)
    compiled = torch.compile(model, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    start = time.process_time()
    for _ in range(steps):
        x = batch()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(compiled(x), torch.randint(10, (len(x),))).backward()
        optimizer.step()
    loop = time.process_time() - start - sum(compiling)
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    aside = start + sum(compiling) + os.times().children_user + os.times().children_system
    print(json.dumps([loop, aside, hashlib.sha256(weights).hexdigest()]))


def launch(*command):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def finish(process):
    """The CPU seconds of the job's loop and of all of it, and a hash of its final weights."""
    loop, aside, weights = json.loads(process.stdout.read())
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args} ended with status {process.returncode}")
    return loop, usage.ru_utime + usage.ru_stime - aside, weights


def main():
    print(f"{'model':<12}{'python':>9}{'run: loop':>11}{'all':>8}{'audits':>8}  same weights")
    for name in MODELS:
        finish(launch(__file__, name, 1))  # fills Inductor's cache
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "report.json"
            plain = launch(__file__, name, STEPS)
            watched = launch("-m", "phantomgrad", "run", "--json", report, __file__, name, STEPS)
            loop, whole, weights = finish(plain)
            watched_loop, watched_whole, watched_weights = finish(watched)
            audits = len(json.loads(report.read_text())["timeline"]["audited"])
        print(
            f"{name:<12}{loop:>8.1f}s{watched_loop / loop:>11.3f}{watched_whole / whole:>8.3f}"
            f"{audits:>8}  {weights == watched_weights}",
            flush=True,
        )


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
