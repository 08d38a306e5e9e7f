"""What an audit across ranks costs: a rank's memory, the traffic, and the first rank's work.

Usage: python benchmarks/parallel.py [memory] [traffic] [judge]

The ranks are processes on this machine, which talk through gloo over loopback.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from _measure import peak_bytes, seconds
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import phantomgrad as pg
from phantomgrad._ranks import sketch
from phantomgrad._ranks.channel import Channel
from phantomgrad._ranks.judge import judge
from phantomgrad._ranks.statement import Holding, Scaling, Statement

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def training(layout, layers, width, tokens):
    """A function that takes one step of Adam."""
    torch.manual_seed(0)
    model = forward = nn.Sequential(*(Block(width) for _ in range(layers)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model:
        if layout == "FSDP2":
            fully_shard(block, mesh=mesh)
        elif layout == "tensor parallel":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if layout == "FSDP2":
        fully_shard(model, mesh=mesh)
    elif layout == "DDP":
        forward = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(0 if layout == "tensor parallel" else dist.get_rank())

    def step():
        forward(torch.randn(tokens, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain(step):
    """Take a step, and give the bytes that this rank wrote to its sockets."""
    before = psutil.Process().io_counters().write_chars
    step()
    dist.barrier()
    return psutil.Process().io_counters().write_chars - before


def audited(step):
    """Take an audited step, and give the bytes that this rank sent for the audit."""
    sent, real = Counter(), Channel.close

    def close(channel, error=None):
        sent[channel] = channel.bytes_sent
        real(channel, error)

    with mock.patch.object(Channel, "close", close), pg.watch() as watcher:
        step()
    report = watcher.report
    assert report.coverage["ranks"] == report.coverage["gradient"] == 1, str(report)
    return sent.total()


def compared(own, added):
    dist.all_reduce(mean := torch.tensor([own, added]) / dist.get_world_size())
    return f"adds {mean[1] / mean[0]:.3f}x to a step's {mean[0] / MIB:.1f} MiB of traffic"


def memory():
    """The peak of live tensors on a rank, in a step whose weights outweigh its activations."""
    layers, width, sent = 24, 512, []
    step = training("FSDP2", layers, width, tokens=16)
    step()
    whole = layers * sum(weight.nbytes for weight in Block(width).parameters())
    resting = 3 * whole / dist.get_world_size()  # its shard, and Adam's two averages
    without = resting + peak_bytes(lambda: sent.append(plain(step)))
    within = resting + peak_bytes(lambda: sent.append(audited(step)))
    yield (
        f"FSDP2 with {whole / MIB:.0f} MiB of weights: an audit peaks at {within / without:.2f}x "
        f"a step's {without / MIB:.0f} MiB, and {compared(*sent)}"
    )


def traffic():
    for layout in ("DDP", "tensor parallel", "FSDP2"):
        step = training(layout, layers=4, width=256, tokens=256)
        step(), step()
        yield f"{layout}: an audit {compared(plain(step), audited(step))}"


def first_ranks_work(ranks=512, tensors=723):
    """Llama 70B has 723 tensors. Under FSDP alone, each rank has a part of each."""
    shares = torch.randn(tensors, ranks, sketch.SIZE)
    shape = Holding(
        0, (), 1 << 17, None, None, None, None, True, [Scaling("train.py:1", 0.5, 1e-6, True)],
        False, 0, "", False, "0" * 16, False, False, (0, ranks), [0], True,
    )  # fmt: skip
    messages = []
    for rank in range(ranks):
        given = sketch.pack(list(0.5 * shares[:, rank] / ranks))
        holdings = [
            replace(
                shape,
                rank=rank,
                names=[f"layers.{place}.attention.wq.weight"],
                true=true,
                applied=given[place],
                first_use=place,
                initial=f"{place:016}[{rank}]",
            )
            for place, true in enumerate(sketch.pack(list(shares[:, rank])))
        ]
        statement = Statement(holdings=holdings, losses=[rank], eps=2.0**-7)
        messages.append(json.dumps(statement.to_json(), separators=(",", ":")))
    verdicts = []
    took = seconds(
        lambda: verdicts.extend(judge([Statement.from_json(json.loads(m)) for m in messages]))
    )
    assert all(len(verdict.proved) == tensors for verdict in verdicts)
    size = sum(map(len, messages)) / MIB
    return f"{ranks} ranks of {tensors} tensors: the first reads {size:.0f} MiB in {took:.0f} s"


def serve(rank, size, path, measure):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(path, size), rank=rank, world_size=size)
    for result in measure():
        if rank == 0:
            print(f"{size} ranks, {result}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def launch(size, measure):
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, f"{folder}/store", measure
        torch.multiprocessing.start_processes(serve, arguments, size, start_method="fork")


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PHANTOMGRAD_RANK_TIMEOUT="400")
    chosen = sys.argv[1:] or ["memory", "traffic", "judge"]
    for measure in (memory, traffic):
        for size in (2, 4, 8) if measure.__name__ in chosen else ():
            launch(size, measure)
    if "judge" in chosen:
        print(first_ranks_work())


if __name__ == "__main__":
    main()
