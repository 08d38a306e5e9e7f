"""What `parallel-gradient` says."""

from collections.abc import Iterable, Mapping

from phantomgrad._ranks.blame import Culprit, Place
from phantomgrad._ranks.verdict import Diagnosis, Problem
from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._report.wording import number, some

_RULE = "parallel-gradient"
NO_OPTIMIZER = (
    "the gradient across ranks was not checked: collectives lie between the weights and the loss, "
    "and no torch.optim optimizer shows what is applied"
)

# For each fault: the message, why it happens, and what to do.
_FAULTS = {
    Diagnosis.UNSUMMED: (
        "copies of these weights are given different gradients",
        "each rank has only its own share of the gradient, so the copies drift apart",
        "sum this gradient over the ranks that hold the copies: with an all-reduce in backward "
        "where a replicated value enters a parallel region, or on `.grad` before the step",
    ),
    Diagnosis.CLIPPED_APART: (
        "the parts of one model are scaled by a different factor on each rank",
        "each rank uses the norm of its own part, which turns the update away from the gradient",
        "sum the squared norms over the ranks that share the model, and clip by that",
    ),
    Diagnosis.CLIPPED_EARLY: (
        "each rank clips its own gradient before the ranks' gradients are combined",
        "a rank with a large gradient then counts for less, which turns the update",
        "combine the gradients first, and clip the result",
    ),
    Diagnosis.SCALED: (
        "these weights get another multiple of their gradient than the rest of the model",
        "their gradient is summed over ranks more often than the others', or divided less often",
        "reduce each gradient once, and divide all by the number of ranks that have their own data",
    ),
    Diagnosis.MISDIRECTED: (
        "the gradient of these weights is not that of the ranks' combined loss",
        "a part of it is lost, counted twice, or combined over the wrong group",
        "check the group, and that backward does the adjoint of what forward does",
    ),
    Diagnosis.WORLD_SIZE: (
        "the whole gradient is off by the size of a process group",
        "the loss is that of all ranks' data, and its gradient is combined like one rank's",
        "give each collective its adjoint, and then average the gradients over the ranks",
    ),
}
# For each place: the label, and advice that is more to the point than the fault's.
_PLACES = {
    Place.USE: ("the gradient that leaves this operation is the first to be wrong", ""),
    Place.ENTRANCE: (
        "a value that the ranks share meets this rank's slice here",
        "pass the value through a function whose backward is an all-reduce over those ranks",
    ),
    Place.WEIGHT: ("the weight is used here", ""),
    Place.FUNCTION: ("the gradient is right after `{}`, and wrong before it", ""),
    Place.HOOK: ("the gradient is right before this hook runs, and wrong after it", ""),
    Place.UNTRACKED: (
        "autograd does not know of this {}",
        "use its differentiable form, as in `torch.distributed.nn.functional`",
    ),
    Place.DTENSOR: (
        "the gradient is right after this conversion, and wrong before it",
        "declare the gradient here: `grad_placements=[Partial()]` if each rank has only a share",
    ),
}
_UNPROVED = {
    Diagnosis.DOUBTFUL: "they began equal on several ranks, and are trained as if they were "
    "shards. Seed shards differently, so that copies can be told from them",
    Diagnosis.LOCAL: "the ranks' weights, or the gradients that they step on, are not the same",
    Diagnosis.ELSEWHERE: "the gradient is also changed by something that is no collective",
    Diagnosis.UNREACHED: "the optimizer holds other tensors than the forward pass reads, or "
    "their gradient is not finite",
}


def unproved(problem: Problem) -> str:
    names, why = some(list(problem.names), 3), _UNPROVED[Diagnosis(problem.cause)]
    return f"the gradient of {names} was not checked across ranks: {why}"


def finding(
    problem: Problem,
    location: Location,
    culprit: Culprit | None,
    shapes: Mapping[str, tuple[int, ...]],
) -> Finding:
    cause = Diagnosis(problem.cause)
    message, why, remedy = _FAULTS[cause]
    label, advice = _PLACES[culprit.place] if culprit else ("", "")
    errors = sorted(problem.names.items(), key=lambda item: -item[1])
    proof = f"against the true gradient of the mean loss, {errors[0][0]} is {errors[0][1]:.0%} off"
    if cause is Diagnosis.CLIPPED_APART:  # Even a small gap is no rounding, and lets copies drift.
        proof = "the ranks' gradients are the true one, each times a factor of its own"
    elif problem.ratio is not None:
        proof = f"the gradient has the right direction, and {number(problem.ratio)} times the size"
    is_asked_for = culprit is not None and culprit.place is Place.UNTRACKED
    is_unsure = problem.is_inferred or cause in (Diagnosis.WORLD_SIZE, Diagnosis.CLIPPED_EARLY)
    return Finding(
        rule=_RULE,
        severity="warning" if is_asked_for or is_unsure else "error",
        location=location,
        message=message,
        label=label.format(culprit.operation if culprit else ""),
        why=why,
        proof=proof,
        help=advice or remedy,
        affected=tuple(Affected(name, shapes.get(name, ()), share=error) for name, error in errors),
        evidence={"cause": problem.cause} | ({"ratio": problem.ratio} if problem.ratio else {}),
        ranks=tuple(problem.ranks),
    )


def unlogged(
    ratio: float,
    location: Location,
    affected: tuple[Affected, ...],
    ranks: Iterable[int],
) -> Finding:
    is_small = ratio < 1
    return Finding(
        rule=_RULE,
        severity="warning",
        location=location,
        message=f"the gradient is {number(ratio)} times the derivative of the loss that is logged",
        why="the gradients are averaged over the ranks, and divided for their number once more"
        if is_small
        else "the gradients are summed over the ranks, and the logged loss is their mean",
        proof="a logged number is the trained loss of all ranks, but for the size of a group",
        help="multiply by the number of ranks, or sum the gradients"
        if is_small
        else "divide the gradients by the number of ranks, or the step grows with the job",
        affected=affected,
        evidence={"cause": "logged loss", "ratio": ratio},
        ranks=tuple(ranks),
    )
