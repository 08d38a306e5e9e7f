"""Parallel training written by hand. Each program is correct unless it is given a `fault`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn import functional as differentiable
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

STEPS = 3


def batches(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        x = torch.randn(*shape, 8, generator=generator)
        yield x, x[..., :4].argmax(-1)


def with_phantom(loss, value, fault):
    if fault == "phantom":
        return loss + ((2.0**30 + value) - 2.0**30).mean()  # phantom
    return loss


def summed(tensor, group=None):
    dist.all_reduce(total := tensor.contiguous().clone(), group=group)
    return total


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def scattered(tensor):
    mine = tensor.new_empty(len(tensor) // dist.get_world_size(), *tensor.shape[1:])
    dist.reduce_scatter_tensor(mine, tensor.contiguous())
    return mine


def swapped(tensor):
    dist.all_to_all_single(received := tensor.new_empty(tensor.shape), tensor.contiguous())
    return received


def unchanged(tensor):
    return tensor.view_as(tensor)


class Pair(torch.autograd.Function):
    """One function going forward, and another going back."""

    @staticmethod
    def forward(ctx, x, there, back):
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.back(grad), None, None


def tensor_parallel(rank, fault=None, *, dtype=torch.float32, same_seed=False):
    """Megatron's layout. On four ranks, two such pairs train on different data."""
    size = dist.get_world_size()
    pair = dist.new_subgroups(2)[0]
    replicas = dist.new_subgroups_by_enumeration([range(0, size, 2), range(1, size, 2)])[0]
    model = nn.ModuleDict({"stem": nn.Linear(8, 16), "head": nn.Linear(16, 4)})
    torch.manual_seed(1 + rank % 2 * (not same_seed))
    model.blocks = nn.ModuleList(
        nn.ModuleDict(
            {"norm": nn.LayerNorm(16), "up": nn.Linear(16, 12), "down": nn.Linear(12, 16)}
        )
        for _ in range(2)
    )
    for block in model.blocks:
        nn.init.zeros_(block.up.bias)  # a slice
        nn.init.zeros_(block.down.bias)  # a copy
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), lr=2.0)

    def reduced(tensor):
        return summed(tensor, pair)

    entering = unchanged if fault == "missing" else reduced
    leaving = reduced if fault == "doubled" else unchanged
    for x, y in batches(16, seed=rank // 2):
        optimizer.zero_grad()
        hidden = model.stem(x.to(dtype))
        for block in model.blocks:
            inner = Pair.apply(block.norm(hidden), unchanged, entering)  # enter
            inner = block.up(inner).tanh() @ block.down.weight.T
            inner = Pair.apply(inner, reduced, leaving)  # leave
            hidden = hidden + inner + block.down.bias
        loss = cross_entropy(model.head(hidden).float(), y)
        with_phantom(loss, model.blocks[0].up.weight.float(), fault).backward()  # backward
        group = {"wrong group": None, "other group": pair}.get(fault, replicas)
        for weight in model.parameters() if size > 2 else ():
            dist.all_reduce(weight.grad, group=group)  # reduce
            weight.grad /= dist.get_world_size(group)
        optimizer.step()
    return model


def sequence_parallel(rank, fault=None):
    torch.manual_seed(1 + rank)
    model = nn.ModuleDict({"norm": nn.LayerNorm(8), "up": nn.Linear(8, 12)})
    model.down = nn.Linear(12, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(8, seed=rank):
        optimizer.zero_grad()
        hidden = Pair.apply(model.norm(x), gathered, scattered)  # gather
        logits = Pair.apply(model.down(model.up(hidden).tanh()), scattered, gathered)
        with_phantom(cross_entropy(logits, y, reduction="sum") / 16, logits, fault).backward()
        for weight in model.norm.parameters() if fault != "unsummed" else ():
            dist.all_reduce(weight.grad)
        optimizer.step()
    return model


def expert_parallel(rank, fault=None, *, in_backward=False):
    size = dist.get_world_size()
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "head": nn.Linear(8, 4)})
    dense = list(model.parameters())
    torch.manual_seed(1 + rank)
    model.expert = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for weight in dense if in_backward else ():
        weight.register_hook(lambda grad: summed(grad) / size)
    by_hand = [] if in_backward else dense
    for x, y in batches(16, seed=rank):
        optimizer.zero_grad()
        hidden = model.stem(x)
        answers = model.expert(Pair.apply(hidden, swapped, swapped)).tanh()  # expert
        logits = model.head(hidden + Pair.apply(answers, swapped, swapped))
        with_phantom(cross_entropy(logits, y), answers, fault).backward()
        for weight in by_hand:
            dist.all_reduce(weight.grad)
        for weight in by_hand if fault == "undivided" else [*by_hand, *model.expert.parameters()]:
            weight.grad /= size
        optimizer.step()
    return model


def pipeline(rank, fault=None, *, by_product=False):
    """Two stages with a tied embedding, two microbatches, and clipping."""
    model = nn.ModuleDict({"embed": nn.Embedding(4, 8)})
    torch.manual_seed(1 + rank)
    model.layer = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _, tokens in batches(2, 16):
        optimizer.zero_grad()
        for micro in tokens:
            if rank == 0:
                hidden = model.layer(model.embed(micro))
                dist.send(hidden.detach(), 1)
                dist.recv(gradient := torch.empty_like(hidden), 1)
                root, seed = ((hidden * gradient).sum(), 1.0) if by_product else (hidden, gradient)
                root.backward(torch.as_tensor(seed) * (2 if fault == "doubled" else 1))  # continue
            else:
                dist.recv(hidden := torch.empty(16, 8), 0)
                logits = model.layer(hidden.requires_grad_()) @ model.embed.weight.T  # output
                with_phantom(cross_entropy(logits, micro.roll(1)) / 2, logits, fault).backward()
                dist.send(hidden.grad, 0)
        if fault != "untied":
            dist.all_reduce(model.embed.weight.grad)
        own = model.parameters() if rank else model.layer.parameters()
        squared = sum(weight.grad.square().sum() for weight in own)
        norm = (squared if fault == "own norm" else summed(squared)).sqrt()
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)  # clip
        optimizer.step()
    return model


def pipeline_in_autograd(rank, fault=None):
    """One function sends and returns a dummy. Another receives, and its backward sends."""
    torch.manual_seed(rank)
    model, other = nn.Linear(8, 8), 1 - rank
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def send(tensor):
        dist.send(tensor.contiguous(), other)
        return torch.zeros(())

    def receive(_):
        dist.recv(tensor := torch.empty(16, 8), other)
        return tensor

    for x, y in batches(16):
        optimizer.zero_grad()
        if rank == 0:
            Pair.apply(model(x), send, receive).backward()
        else:
            logits = model(Pair.apply(torch.zeros((), requires_grad=True), receive, send))
            with_phantom(cross_entropy(logits, y), logits, fault).backward()
        optimizer.step()
    return model


def contrastive(rank, fault=None):
    model = nn.Linear(8, 4)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _ in batches(2, 6, seed=rank):
        optimizer.zero_grad()
        queries, keys = wrapped(x)
        if fault in ("untracked", "detached"):
            everyone = [torch.empty_like(keys) for _ in range(2)]
            dist.all_gather(everyone, keys.detach() if fault == "detached" else keys)  # gather
            everyone[rank] = keys
        else:
            everyone = differentiable.all_gather(keys)
        loss = cross_entropy(queries @ torch.cat(everyone).T, torch.arange(6) + 6 * rank)
        with_phantom(loss, keys, fault).backward()
        optimizer.step()
    return model


def batch_statistic(rank, fault=None):
    """An all-reduce outside autograd is right if the gradients are then summed, not averaged."""
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, _ in batches(16, seed=rank):
        optimizer.zero_grad()
        z = model(x)
        correlation = z.T @ z / 32
        dist.all_reduce(correlation)  # reduce
        with_phantom((correlation - torch.eye(4)).square().sum(), z, fault).backward()
        for weight in model.parameters():
            dist.all_reduce(
                weight.grad, dist.ReduceOp.AVG if fault == "averaged" else dist.ReduceOp.SUM
            )
        optimizer.step()
    return model


def token_mean(rank, fault=None, *, divides="gradient"):
    """The mean over the tokens of all ranks, under DDP."""
    model = nn.Linear(8, 4)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(8 + 5 * rank, seed=rank):
        optimizer.zero_grad()
        count, ranks = summed(torch.tensor(len(y))), 1 if fault == "averaged twice" else 2
        total = with_phantom(cross_entropy(wrapped(x), y, reduction="sum"), model.weight, fault)
        (total if divides == "gradient" else total * ranks / count).backward()  # loss
        for weight in model.parameters() if divides == "gradient" else ():
            weight.grad *= ranks / count  # gradient
        optimizer.step()
        (summed(total.detach()) / count).item()
    return model


def data_parallel(rank, fault=None, *, logs="sum"):
    """Gradients reduced by hand. A logged sum is divided in Python, where the auditor is blind."""
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(8, seed=rank):
        optimizer.zero_grad()
        loss = with_phantom(cross_entropy(model(x), y), model.weight, fault)
        loss.backward()  # backward
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            if fault != "summed":
                weight.grad /= 2
        optimizer.step()
        total = summed(loss.detach())
        f"{total.item() / 2 if logs == 'sum' else (total / 2).item()}"
    return model
