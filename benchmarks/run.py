"""What `phantomgrad run` adds to a job's time, and whether its memory grows with the run.

    python benchmarks/run.py [mnist] [transformer] [distilbert] [host] [memory]

Each job runs twice at once, under `python` and under `phantomgrad run` with default settings. The
two take turns on one thread, a few steps each, so that a busy machine slows both alike. The figure
is the processor time of the whole command: start-up, audits and the report included. The data is
random and so are the weights, which changes no step's cost.

`host` is GPT-2's 148 parameter tensors at a tiny width, so that the step is all Python, as it is on
a fast GPU. Its figure is the median step, which is a quiet one.
"""

import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = {"mnist": 1000, "transformer": 2000, "distilbert": 200, "host": 400}
TURNS = 200


def mnist():
    import torch
    from torch import nn

    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
    )
    images, labels = torch.randn(16, 128, 1, 28, 28), torch.randint(10, (16, 128))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return optimizer, lambda i: nn.functional.cross_entropy(model(images[i % 16]), labels[i % 16])


def tiny():
    import torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(64, 16), nn.Tanh(), nn.Linear(16, 64))

    def loss(_):
        tokens = torch.randint(32, (16,))
        return nn.functional.cross_entropy(model(tokens), tokens)

    return torch.optim.SGD(model.parameters(), lr=0.01), loss


def transformer(width=128, layers=2, batch=16, length=64):
    import torch
    from torch import nn

    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(512, width),
        nn.TransformerEncoder(layer, layers, enable_nested_tensor=False),
        nn.Linear(width, 512),
    )

    def loss(_):
        tokens = torch.randint(512, (batch, length + 1))
        return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])

    return torch.optim.AdamW(model.parameters(), lr=1e-3), loss


def distilbert():
    import torch
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig()).train()

    def loss(_):
        return model(torch.randint(1, 30000, (4, 32)), labels=torch.randint(2, (4,))).loss

    return torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True), loss


def host():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_head=1, n_positions=4)).train()
    tokens = torch.randint(32, (1, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return optimizer, lambda _: model(tokens, labels=tokens, use_cache=False).loss


def train(job, steps, after_step):
    import torch

    torch.manual_seed(0)
    optimizer, loss = job()
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        if job is not mnist:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        after_step(step + 1)


def take_turns(name, steps):
    def wait(step):
        if step % (steps // TURNS) == 0:
            print(time.process_time(), flush=True)
            sys.stdin.readline()

    train(globals()[name], steps, wait)


def memory():
    """Python's live blocks and the resident size, at 1,000 steps and at 10,000."""

    def measure(step):
        if step in (1000, 10000):
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
            print(f"  after {step:>6,} steps: {megabytes:.1f} MiB resident, ", end="")
            print(f"{sys.getallocatedblocks():,} Python blocks")

    train(tiny, 10000, measure)


def commands(report):
    watched = [sys.executable, "-m", "phantomgrad", "run", "--json", report]
    return {"python": [sys.executable, __file__], "phantomgrad run": [*watched, __file__]}


def compare(name, steps, report):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    sides = [
        subprocess.Popen([*command, "--job", name, str(steps)], bufsize=0, **pipes)
        for command in commands(report).values()
    ]
    clocks = [[side.stdout.readline() for side in sides]]
    for _ in range(TURNS):
        clocks.append([side.stdin.write(b"\n") and side.stdout.readline() for side in sides])
    turns = [
        (float(after[1]) - float(before[1])) / (float(after[0]) - float(before[0]))
        for before, after in itertools.pairwise(clocks[:-1])
    ]
    seconds = []
    for side in sides:
        _, status, usage = os.wait4(side.pid, 0)
        assert status == 0, f"{side.args} ended with status {status}"
        seconds.append(usage.ru_utime + usage.ru_stime)
    audited = json.loads(Path(report).read_text())["timeline"]["audited"]
    print(
        f"{name:<12} {steps:>5,} steps: python {seconds[0]:6.1f} s, run {seconds[1]:6.1f} s, "
        f"{seconds[1] / seconds[0] - 1:+.1%}; median turn {statistics.median(turns):.3f}x; "
        f"audited in full: {audited}",
        flush=True,
    )


def main(names):
    os.environ["OMP_NUM_THREADS"] = "1"
    # glibc tunes these to the largest block freed so far, which would favour the audited side.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**30)
    with tempfile.TemporaryDirectory() as folder:
        report = str(Path(folder, "report.json"))
        for name in names or [*STEPS, "memory"]:
            if name == "memory":
                for label, command in commands(report).items():
                    print(f"memory under {label}", flush=True)
                    subprocess.run([*command, "--memory"], stderr=subprocess.DEVNULL, check=True)
            else:
                compare(name, STEPS[name], report)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        take_turns(sys.argv[2], int(sys.argv[3]))
    elif sys.argv[1:] == ["--memory"]:
        memory()
    else:
        main(sys.argv[1:])
