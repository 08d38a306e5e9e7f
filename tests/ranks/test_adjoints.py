"""Each form of each collective has its true adjoint: the right backward is proved, and no other."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks.jobs import alarms, assert_proved
from ranks.programs import Pair, batches, gathered, scattered, summed, swapped
from torch import nn
from torch.distributed.nn import functional as differentiable

WORLD = dist.group


def averaged(x):
    dist.all_reduce(x := x.clone(), dist.ReduceOp.AVG, async_op=True).wait()
    return x


def gathered_into_one(x):
    dist.all_gather_into_tensor(whole := x.new_empty(2 * len(x), x.shape[1]), x.contiguous())
    return whole


def scattered_from_list(x):
    parts = list(x.contiguous().chunk(2))
    dist.reduce_scatter(mine := torch.empty_like(parts[0]), parts)
    return mine


def unevenly(sizes):
    """Rank a sends `sizes[a][b]` rows to rank b."""

    def swap(x):
        incoming = [row[dist.get_rank()] for row in sizes]
        received = x.new_empty(sum(incoming), x.shape[1])
        dist.all_to_all_single(received, x.contiguous(), incoming, list(sizes[dist.get_rank()]))
        return received

    return swap


def passed_on(x):
    """Each rank posts its receive before its send, as ring attention does."""
    other, received = 1 - dist.get_rank(), x.new_empty(x.shape)
    ops = [dist.P2POp(dist.irecv, received, other), dist.P2POp(dist.isend, x.contiguous(), other)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return received


def halves(x):
    return list(x.chunk(2))


def coalesced(x):
    return torch.cat(functional.all_reduce_coalesced(halves(x), "sum", WORLD.WORLD))


def resharded(there):
    def move(x):
        name = WORLD.WORLD.group_name
        return torch.ops._dtensor.shard_dim_alltoall(x.contiguous(), there, 1 - there, name)

    return move


# Each is a differentiable function, or a collective and its adjoint.
FORMS = {
    "all_reduce": (summed, summed),
    "asynchronous mean": (averaged, averaged),
    "all_gather": (gathered, scattered),
    "all_gather_into_tensor": (gathered_into_one, scattered_from_list),
    "reduce_scatter": (scattered_from_list, gathered),
    "all_to_all_single": (swapped, swapped),
    "uneven all_to_all_single": (unevenly([(1, 3), (2, 2)]), unevenly([(1, 2), (3, 2)])),
    "isend and irecv": (passed_on, passed_on),
    "shard_dim_alltoall": (resharded(0), resharded(1)),
    "nn all_reduce": differentiable.all_reduce,
    "nn broadcast": lambda x: x + differentiable.broadcast(x, 1),
    "nn reduce": lambda x: differentiable.reduce(x, 0) * (dist.get_rank() == 0) + x,
    "nn gather": lambda x: sum(differentiable.gather(x, 0)) + x,
    "nn scatter": lambda x: differentiable.scatter(halves(x), 1) + x[:2],
    "functional all_reduce": lambda x: functional.all_reduce(x, "sum", WORLD.WORLD),
    "functional all_gather": lambda x: functional.all_gather_tensor(x, 1, WORLD.WORLD),
    "functional scatter": lambda x: functional.reduce_scatter_tensor(x, "sum", 0, WORLD.WORLD),
    "functional all_to_all": lambda x: functional.all_to_all_single(x, None, None, WORLD.WORLD),
    "functional coalesced": coalesced,
}  # fmt: skip
if torch.__version__ < "2.10":  # Its functional collectives have no backward.
    FORMS = {name: form for name, form in FORMS.items() if not name.startswith("functional")}


def through_each(rank, wrong=()):
    """One layer for each form. The `wrong` ones get the other rank's gradient, shifted."""
    torch.manual_seed(1 + rank)
    model = nn.ModuleDict({name: nn.Linear(8, 4, bias=False) for name in FORMS})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, _ in batches(4, seed=rank):
        optimizer.zero_grad()
        loss = 0
        for name, form in FORMS.items():
            hidden = model[name](x)
            if name in wrong:
                hidden = Pair.apply(hidden, torch.clone, lambda grad: passed_on(grad.roll(1)))
            hidden = Pair.apply(hidden, *form) if isinstance(form, tuple) else form(hidden)
            loss = loss + (hidden + rank).sin().mean()
        loss.backward()
        optimizer.step()
    return model


def test_every_form_is_proved_with_its_right_backward(two):
    assert_proved(two.watch(through_each))


def test_every_form_shows_a_wrong_backward_behind_it(two):
    wrong = list(FORMS)[1:]
    report = two.report(through_each, wrong)
    assert [rule for rule, _ in alarms(report)] == ["parallel-gradient"]
    assert set(report.unproved["ranks"]) == {f"{name}.weight" for name in wrong}
