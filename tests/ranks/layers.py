"""More parallel training by hand: the layers of a large transformer, and ways to sum gradients.

Each program is correct unless it is given a `fault`.
"""

import torch
import torch.distributed as dist
from ranks.programs import (
    Pair,
    batches,
    gathered,
    scattered,
    summed,
    swapped,
    unchanged,
    with_phantom,
)
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention


def split_model(rank, **slices):
    """A stem and a head that all ranks share, and linear layers of which each has a slice."""
    model = nn.ModuleDict({"stem": nn.Linear(8, 8), "head": nn.Linear(8, 4)})
    torch.manual_seed(1 + rank)
    model.update({name: nn.Linear(*sizes, bias=False) for name, sizes in slices.items()})
    return model


def average(weights, group=None):
    for weight in weights:
        dist.all_reduce(weight.grad, group=group)  # average
        weight.grad /= dist.get_world_size(group)


class SplitCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, is_label, is_local):
        dist.all_reduce(top := logits.amax(-1, keepdim=True), dist.ReduceOp.MAX)
        own = (logits - top).exp().sum(-1, keepdim=True)
        total = summed(own)
        ctx.save_for_backward((logits - top).exp() / (own if is_local else total) - is_label)
        return total.log() - summed(((logits - top) * is_label).sum(-1, keepdim=True))

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None, None


def vocabulary(rank, fault=None):
    """Each rank has half of a tied embedding, and so half of the logits."""
    model = nn.ModuleDict({"middle": nn.Linear(8, 8)})
    torch.manual_seed(1 + rank)
    model.embed = nn.Embedding(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _, tokens in batches(16):
        optimizer.zero_grad()
        rows = model.embed(tokens % 2) * (tokens // 2 == rank).unsqueeze(1)
        hidden = Pair.apply(model.middle(Pair.apply(rows, summed, unchanged)), unchanged, summed)
        logits = hidden @ model.embed.weight.T
        is_label = torch.eye(4)[tokens.roll(1)].chunk(2, 1)[rank]
        losses = SplitCrossEntropy.apply(logits, is_label, fault == "local softmax")  # loss
        with_phantom(losses.mean(), hidden, fault).backward()
        optimizer.step()
    return model


def heads(rank, fault=None):
    """Each rank has two heads of queries. All heads share their norm, keys and values."""
    shared = {"pairs": nn.Linear(8, 8, bias=False), "norm": nn.RMSNorm(4)}
    model = split_model(rank, queries=(8, 8), out=(8, 8))
    model.update(shared)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(8):
        optimizer.zero_grad()
        inner = Pair.apply(hidden := model.stem(x), unchanged, summed)
        queries = model.queries(hidden if fault == "around" else inner)  # queries
        queries = model.norm(queries.view(8, 2, 4)).transpose(0, 1)  # norm
        keys, values = model.pairs(inner).expand(2, -1, -1).chunk(2, -1)  # pairs
        mixed = scaled_dot_product_attention(queries, keys, values).transpose(0, 1).flatten(1)
        logits = model.head(hidden + Pair.apply(model.out(mixed), summed, unchanged))
        with_phantom(cross_entropy(logits, y), logits, fault).backward()
        for name in sorted(shared.keys() - {fault}) + ["head"] * (fault == "summed too"):
            dist.all_reduce(model[name].weight.grad)  # sum
        if fault == "own norm":  # The copies outweigh the slices, so the two norms are close.
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clip
        optimizer.step()
    return model


class GatheredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, forgets_others):
        ctx.save_for_backward(x, weight)
        ctx.forgets_others = forgets_others
        return gathered(x) @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        whole = x.repeat(2, 1) if ctx.forgets_others else gathered(x)
        return scattered(grad @ weight), grad.T @ whole, None


def fused(rank, fault=None):
    """Sequence parallelism, with the gather inside the layer and the sums in hooks."""
    model = split_model(rank, up=(8, 8), down=(8, 8))
    for weight in (*model.stem.parameters(), *model.head.parameters()):
        share = 0.5 if fault == "averaged" else 1
        weight.register_hook(lambda grad, share=share: summed(grad) * share)  # hook
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(8, seed=rank):
        optimizer.zero_grad()
        hidden = model.stem(x)
        inner = GatheredLinear.apply(hidden, model.up.weight, fault == "own input")  # layer
        logits = model.head(hidden + Pair.apply(model.down(inner.tanh()), scattered, gathered))
        with_phantom(cross_entropy(logits, y) / 2, logits, fault).backward()
        optimizer.step()
    return model


def shifted(by):
    def shift(x):
        rank, size, received = dist.get_rank(), dist.get_world_size(), x.new_empty(x.shape)
        sending = dist.isend(x.contiguous(), (rank + by) % size)
        dist.recv(received, (rank - by) % size)  # receive
        sending.wait()
        return received

    return shift


def ring(rank, fault=None):
    """Context parallelism: keys and values go round the ranks."""
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("queries", "pairs")})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    back = shifted(1 if fault == "same way" else -1)
    for x, y in batches(8, seed=rank):
        optimizer.zero_grad()
        blocks = [model.pairs(x)]
        while len(blocks) < dist.get_world_size():
            if fault == "untracked":
                blocks.append(shifted(1)(blocks[-1].detach()))
            else:
                blocks.append(Pair.apply(blocks[-1], shifted(1), back))  # pass
        logits = (model.queries(x) @ torch.cat(blocks).T).softmax(-1) @ torch.cat(blocks)
        with_phantom(cross_entropy(logits, y), logits, fault).backward()
        average(model.parameters())
        optimizer.step()
    return model


def exchanged_heads(rank, fault=None):
    """Ulysses: ranks trade tokens for heads, attend, and trade back. No weight lies between."""
    model = nn.ModuleDict({"project": nn.Linear(8, 24), "head": nn.Linear(8, 4)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    back = {name: unchanged if fault == name else swapped for name in ("there", "back")}
    for x, y in batches(6, seed=rank):
        optimizer.zero_grad()
        by_head = model.project(x).view(6, 2, 12).transpose(0, 1)
        by_head = Pair.apply(by_head, swapped, back["there"]).view(1, 12, 12)  # there
        mixed = scaled_dot_product_attention(*by_head.chunk(3, -1)).view(2, 6, 4)
        mixed = Pair.apply(mixed, swapped, back["back"])  # back
        logits = model.head(mixed.transpose(0, 1).flatten(1))
        with_phantom(cross_entropy(logits, y), logits, fault).backward()
        average(model.parameters())
        optimizer.step()
    return model


def mlp(model, x, fault):
    hidden = model.stem(x)
    inner = Pair.apply(hidden, unchanged, unchanged if fault == "missing" else summed)  # enter
    return model.head(hidden + Pair.apply(model.down(model.up(inner).tanh()), summed, unchanged))


def penalty(rank, fault=None):
    """The ranks share a loss, and each adds a penalty on the weights that it holds."""
    model = split_model(rank, up=(8, 8), down=(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(16):
        optimizer.zero_grad()
        loss = cross_entropy(logits := mlp(model, x, fault), y)
        loss = loss + 0.1 * sum(weight.square().sum() for weight in model.parameters())
        with_phantom(loss, logits, fault).backward()
        optimizer.step()
    return model


def two_optimizers(rank, fault=None):
    """The first steps the copies, and the second the slices."""
    model = split_model(rank, up=(8, 8), down=(8, 8))
    weights = list(model.parameters())
    optimizers = torch.optim.SGD(weights[:4], lr=0.1), torch.optim.Adam(weights[4:])
    for x, y in batches(16):
        model.zero_grad()
        with_phantom(cross_entropy(logits := mlp(model, x, fault), y), logits, fault).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def masters(rank, fault=None):
    """The optimizer steps float32 copies of a bfloat16 model."""
    model = split_model(rank, up=(8, 8), down=(8, 8)).bfloat16()
    pairs = [(weight, weight.detach().float()) for weight in model.parameters()]
    optimizer = torch.optim.SGD([master for _, master in pairs], lr=0.1)
    for x, y in batches(16):
        model.zero_grad()
        logits = mlp(model, x.bfloat16(), fault).float()
        with_phantom(cross_entropy(logits, y), logits, fault).backward()
        for weight, master in pairs:
            master.grad = weight.grad.float()
        optimizer.step()
        for weight, master in pairs:
            weight.data.copy_(master)
    return model


def owners(rank, fault=None):
    """Each rank steps every other weight, and then broadcasts it."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights[rank::2], lr=0.1)
    for x, y in batches(8, seed=rank):
        model.zero_grad()
        with_phantom(cross_entropy(logits := model(x), y), logits, fault).backward()
        average(weights)
        nn.utils.clip_grad_norm_(weights[rank::2] if fault == "own norm" else weights, 0.01)  # clip
        optimizer.step()
        for place, weight in enumerate(weights):
            dist.broadcast(weight.data, place % 2)
    return model


def weighted(rank, fault=None):
    """Each rank weighs its gradient by its share of the data."""
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(4 + 8 * rank, seed=rank):
        optimizer.zero_grad()
        with_phantom(cross_entropy(logits := model(x), y), logits, fault).backward()
        if fault == "clipped first":
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clip
        for weight in model.parameters() if fault != "clipped first" else ():
            weight.grad *= len(y) / 8
        average(model.parameters())
        optimizer.step()
    return model


def averaged(rank, fault=None, *, under_ddp=True):
    """The ranks' mean loss is logged, and their gradients are averaged once."""
    model = nn.Linear(8, 4)
    forward = nn.parallel.DistributedDataParallel(model) if under_ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in batches(2, 8, seed=rank):
        optimizer.zero_grad()
        total = 0
        for x, y in zip(inputs, labels, strict=True):
            loss = with_phantom(cross_entropy(forward(x), y), model.weight, fault)
            (loss / (4 if fault == "loss divided" else 2)).backward()  # backward
            total = total + loss.detach() / 2
        for weight in () if under_ddp else model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= 4 if fault == "gradient divided" else 2  # divide
        optimizer.step()
        (summed(total) / 2).item()
    return model
