"""Training on torch's own engines. Each program is correct unless it is given a `fault`."""

import contextlib

import torch
import torch.distributed as dist
from ranks.programs import batches, with_phantom
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width=16, *, reentrant=None):
        super().__init__()
        self.norm, self.reentrant = nn.LayerNorm(width), reentrant
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def branch(self, x):
        return self.down(nn.functional.gelu(self.up(self.norm(x))))

    def forward(self, x):
        if self.reentrant is None:
            return x + self.branch(x)
        return x + checkpoint(self.branch, x, use_reentrant=self.reentrant)


def network(width=16, classes=5, **options):
    blocks = (Block(width, **options) for _ in range(2))
    return nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, classes))


def fit(model, forward, seed, fault, *, clip=None, microbatches=1):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for inputs, labels in batches(microbatches, 16, seed=seed):
        optimizer.zero_grad()
        for x, y in zip(inputs, labels, strict=True):
            logits = forward(x).float()
            with_phantom(cross_entropy(logits, y) / microbatches, logits, fault).backward()
        if clip is not None:
            clip()
        optimizer.step()
    return model


def ddp(rank, fault=None, *, reentrant=None):
    model = network(reentrant=reentrant)
    model.insert(1, nn.BatchNorm1d(16))
    wrapped = nn.parallel.DistributedDataParallel(model)
    return fit(model, wrapped, rank, fault, microbatches=2)


class Branches(nn.ModuleList):
    def forward(self, x):
        return self[dist.get_rank()](x) + self[2](x)


def ddp_with_unused(rank, fault=None):
    model = Branches(nn.Linear(8, 4) for _ in range(3))
    return fit(
        model, nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), rank, fault
    )


def fsdp2(rank, fault=None, *, dtype=None, frozen=False, shape=(2,), width=16, **options):
    model = network(width, **options)
    model[1].up.requires_grad_(not frozen)
    names = ("replicas", "shards")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (model[1], model[2], model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))

    def clip():
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        shards = [g.to_local() for g in gradients] if fault == "own norm" else gradients
        norm = nn.utils.get_total_norm(shards)
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)  # clip

    return fit(model, model, rank, fault, clip=clip, microbatches=2)


def fsdp1(rank, fault=None, *, strategy="FULL_SHARD", dtype=None, use_orig_params=False):
    model = fsdp.FullyShardedDataParallel(
        network(),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=fsdp.MixedPrecision(dtype),
        use_orig_params=use_orig_params,
    )

    def clip():
        if fault == "own norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # clip
        else:
            model.clip_grad_norm_(0.1)

    return fit(model, model, rank, fault, clip=clip)


def tensor_parallel(rank, fault=None, *, sharded=False):
    model = network()
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model[1:3]:
        parallel.parallelize_module(block, mesh["tp"], plan)
    for module in (model[1], model[2], model) if sharded else ():
        fsdp.fully_shard(module, mesh=mesh["dp"])
    return fit(model, model, rank // 2, fault)


def sequence_and_loss_parallel(rank, fault=None, *, splits_loss=True):
    """torchtitan's plan: tokens are split between the blocks, and classes at the end."""
    model = nn.Sequential(nn.Embedding(4, 16), Block(), nn.RMSNorm(16), nn.Linear(16, 6))
    mesh = init_device_mesh("cpu", (2,))
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1.norm": parallel.SequenceParallel(),
        "1.up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "1.down": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "2": parallel.SequenceParallel(),
        "3": parallel.ColwiseParallel(
            input_layouts=Shard(1),
            output_layouts=Shard(-1) if splits_loss else Replicate(),
            use_local_output=not splits_loss,
        ),
    }
    parallel.parallelize_module(model, mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _, tokens in batches(2, 8):
        optimizer.zero_grad()
        with parallel.loss_parallel() if splits_loss else contextlib.nullcontext():
            logits = model(tokens).flatten(0, 1)
            if fault == "phantom":
                logits = logits + ((2.0**30 + logits) - 2.0**30)  # phantom
            cross_entropy(logits, tokens.flatten().roll(1)).backward()
        optimizer.step()
    return model


def unwrapped(rank, fault=None):
    """A replicated weight meets this rank's tokens as a plain tensor."""
    mesh = init_device_mesh("cpu", (2,))
    model = nn.ParameterDict({"head": distribute_tensor(torch.randn(8, 4), mesh, [Replicate()])})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(16):
        optimizer.zero_grad()
        placements = None if fault == "placements" else [Partial()]
        head = model["head"].to_local(grad_placements=placements)  # unwrap
        logits = DTensor.from_local(x.chunk(2)[rank] @ head, mesh, [Shard(0)]).full_tensor()
        with_phantom(cross_entropy(logits, y), logits, fault).backward()
        optimizer.step()
    return model


def pipeline(rank, fault=None, *, schedule="1F1B", replicas=1):
    size, each = dist.get_world_size() // replicas, 2 if schedule.startswith("Interleaved") else 1
    mesh = init_device_mesh("cpu", (replicas, size), mesh_dim_names=("dp", "pp"))
    (replica, rank), group = divmod(rank, size), mesh["pp"].get_group()
    layers = [nn.Sequential(nn.Linear(8, 8), Block(8)) for _ in range(size * each)]
    model = nn.ModuleDict({str(n): layers[n] for n in range(rank, size * each, size)})
    for layer in model.values() if replicas > 1 else ():
        fsdp.fully_shard(layer, mesh=mesh["dp"])
    stages = [
        pipelining.PipelineStage(layer, int(n), size * each, torch.device("cpu"), group=group)
        for n, layer in model.items()
    ]

    def loss(logits, y):
        return with_phantom(cross_entropy(logits, y), logits, fault)

    kind = pipelining.schedules.get_schedule_class(schedule)
    plan = kind(stages if each > 1 else stages[0], n_microbatches=4, loss_fn=loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in batches(16, seed=replica):
        optimizer.zero_grad()
        plan.step(*[x] * (rank == 0), target=y if rank == size - 1 else None)
        if fault == "own norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clip
        optimizer.step()
    return model
