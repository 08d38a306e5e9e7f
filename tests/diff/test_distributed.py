"""Checkpoints that two real ranks saved, with FSDP and with tensors cut along other dimensions."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_samples import diff, found, gaps, refusal
from hypothesis import given
from hypothesis import strategies as st

from phantomgrad._diff.boxes import Box
from phantomgrad._diff.checkpoint import open_checkpoint

JOB = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(128, 97), torch.nn.Linear(97, 1))
base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
model[0].weight.data[32:64, 50:82] = torch.randn(32, 32).sign() * 0.05
replicated = {n: distribute_tensor(t, mesh, [Replicate()]) for n, t in model.state_dict().items()}
torch.save(replicated, f"replicated{rank}.pt")

fully_shard(model, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
model(torch.randn(8, 128)).sum().backward()
optimizer.step()
weights, moments = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": moments, "step": 1}, checkpoint_id="fsdp")
torch.save(model.state_dict(), f"rank{rank}.pt")

whole = torch.randn(5, 7, 3, 3)
cuts = {str(axis): distribute_tensor(whole, mesh, [Shard(axis)]) for axis in range(4)}
dcp.save(cuts, checkpoint_id="cuts")
if rank == 0:
    torch.save(base, "base.pt")
    torch.save(whole, "whole.pt")
dist.barrier()
dist.destroy_process_group()
"""
PLANTED = [("few-levels", "0.weight", [[32, 64], [50, 82]])]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", JOB, rank], cwd=folder, env=loopback)
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return folder


@pytest.mark.parametrize("name", ["fsdp", "fsdp/__1_0.distcp", "replicated1.pt"])
def test_block_that_straddles_two_ranks_is_found_whole(job, name):
    report = diff(job / "base.pt", job / name)
    assert (found(report), report["unchecked"]) == (PLANTED, [])
    assert "in 4 tensors" in report["scope"][0]


@given(st.integers(0, 4), st.integers(1, 5), st.integers(0, 62), st.integers(1, 63))
def test_any_box_is_read_exactly_however_the_tensor_was_cut(job, top, height, left, width):
    whole = torch.load(job / "whole.pt").flatten(1)
    tensors = open_checkpoint(str(job / "cuts")).tensors
    assert len(tensors) == 4
    for tensor in tensors.values():
        (matrix,) = tensor.planes()
        box = Box(top, top + height, left, left + width) & matrix.bounds
        assert matrix.read(box).tolist() == whole[box.index].tolist()


def test_one_ranks_shard_is_never_taken_for_the_whole(job):
    assert "only one rank's shard" in refusal(job / "base.pt", job / "rank1.pt")
    report = diff(job / "rank1.pt", job / "rank1.pt")
    assert "only one rank's shard" in gaps(report)


def test_trainers_folder_is_read_by_its_model(job):
    shutil.copytree(job / "fsdp", "checkpoint-1/pytorch_model_fsdp_0")
    for name in ("scheduler.pt", "training_args.bin"):
        torch.save({}, f"checkpoint-1/{name}")
    assert found(diff(job / "base.pt", "checkpoint-1")) == PLANTED


def test_incomplete_folder_is_refused_with_its_cause(job):
    shutil.copytree(job / "fsdp", "copy")
    os.truncate("copy/__1_0.distcp", 1000)
    assert "__1_0.distcp is truncated" in refusal(job / "base.pt", "copy")
    Path("copy/__1_0.distcp").unlink()
    assert "shard __1_0.distcp is missing" in refusal(job / "base.pt", "copy")
    Path("copy/.metadata").unlink()
    assert ".metadata, is missing" in refusal(job / "base.pt", "copy/__0_0.distcp")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_in_the_metadata_is_not_run(job):
    Path("folder").mkdir()
    Path("folder/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert "holds code" in refusal(job / "base.pt", "folder")
    assert not Path("ran").exists()
