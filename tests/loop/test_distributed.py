"""Two gloo ranks on loopback give one report."""

import json
import socket

import pytest
from loop.scripts import line_of, python, run, write

SCENARIOS = """
    import contextlib, copy, json, sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.nn.parallel import DistributedDataParallel as DDP
    import phantomgrad as pg

    def train(name, rank):
        torch.manual_seed(rank if name == "different seeds" else 0)
        model, head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
        whole = nn.Sequential(model, head)
        by_hand = name in ("by hand", "different seeds", "local steps")
        if name == "sharded":
            forward = fully_shard(whole, mesh=init_device_mesh("cpu", (2,)))
        elif name == "head outside":
            forward = nn.Sequential(DDP(model), head)
        else:
            forward = whole if by_hand else DDP(whole)
        optimizer = torch.optim.SGD(whole.parameters(), lr=0.1)
        if name == "zero":
            optimizer = ZeroRedundancyOptimizer(whole.parameters(), torch.optim.Adam)
        torch.manual_seed(rank)
        for step in range(8):
            optimizer.zero_grad()
            x = torch.randn(4 + 8 * rank * (name == "uneven"), 4)
            with forward.no_sync() if name == "no sync" else contextlib.nullcontext():  # no sync
                y = forward.module(x) if name == "bypassed" else forward(x)  # bypassed head outside
                y.square().mean().backward()  # uneven
            if name in ("by hand", "different seeds"):
                for p in whole.parameters():
                    dist.all_reduce(p.grad)
                    p.grad /= 2
            if name == "sharded" or (name == "one rank clips" and rank == 0):
                nn.utils.clip_grad_norm_(whole.parameters(), 0.01)  # one rank clips
            optimizer.step()  # different seeds
            if name == "local steps" and step % 3 == 2:
                for p in whole.parameters():
                    dist.all_reduce(p.data)
                    p.data /= 2
            if name == "one rank reloads" and step == 3 and rank == 1:
                head.load_state_dict(nn.Linear(4, 1).state_dict())  # one rank reloads
            dist.barrier()

    def main(rank, names):
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        for name in names:
            with pg.watch() as watcher:
                train(name, rank)
            with open(f"{name}.{rank}.json", "w") as file:
                file.write(watcher.report.to_json())
        dist.destroy_process_group()

    if __name__ == "__main__":
        import gc, torch._dynamo
        gc.freeze()
        torch.multiprocessing.start_processes(main, (sys.argv[1:],), 2, start_method="fork")
"""
HONEST = ["wrapped", "by hand", "local steps", "sharded", "zero"]
UNSYNCED = ["bypassed", "no sync", "head outside", "different seeds", "one rank clips"]
FAULTY = dict.fromkeys([*UNSYNCED, "one rank reloads"], "unsynced") | {
    "uneven": "uneven-accumulation"
}

BYPASS = """
    import sys, torch, torch.distributed as dist

    def main(rank=None):
        if rank is None:
            dist.init_process_group("gloo")
        else:
            store = dist.FileStore("store", 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            y = model.module(torch.ones(2, 4) * dist.get_rank())  # culprit
            y.square().mean().backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2) if "spawn" in sys.argv else main()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def test_ranks_that_should_agree_are_compared(tmp_path):
    write(tmp_path, SCENARIOS)
    result = python(tmp_path, "train.py", *HONEST, *FAULTY)
    assert result.status == 0, result.err
    outcomes = {}
    for name in [*HONEST, *FAULTY]:
        reports = [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}.?.json")]
        alarms = [f for report in reports for f in report["findings"] if f["severity"] != "note"]
        outcomes[name] = {(f["rule"], name in line_of(tmp_path, f).split("#")[-1]) for f in alarms}
    expected = {name: {(rule, True)} for name, rule in FAULTY.items()}
    assert outcomes == {name: set() for name in HONEST} | expected


@pytest.mark.parametrize("launcher", ["spawn", "torchrun", "torchrun outside"])
def test_every_launcher_gives_one_report_that_names_the_ranks(tmp_path, launcher):
    write(tmp_path, BYPASS)
    torchrun = [*TORCHRUN, f"--master-port={free_port()}"]
    if launcher == "torchrun outside":
        inner = ["-m", "phantomgrad", "run", "--json", "report.json", "--fail-on", "never"]
        result = python(tmp_path, *torchrun, *inner, "train.py")
    else:
        target = ["train.py", "spawn"] if launcher == "spawn" else [*torchrun, "train.py"]
        result = run(tmp_path, *target)
    assert result.status == (0 if launcher == "torchrun outside" else 10), result.err
    assert [(f["rule"], f["ranks"]) for f in result.alarms] == [("unsynced", [0, 1])]
    assert "# culprit" in line_of(tmp_path, result.alarms[0])
    assert result.err.count("have different digests") == result.err.count("phantomgrad: ") == 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
