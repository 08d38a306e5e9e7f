"""Constants that go on the tape as the calls that made them, and not as numbers.

Masks do, so that a rule can compare afresh. In a large step so do dropout's draws and the casts of
frozen weights, which are as large as the activations and would undo checkpointing if kept.
"""

from phantomgrad._record.invocation import Invocation
from phantomgrad._record.retention import Retention
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Call
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import dispatch


def draw(invocation: Invocation, retention: Retention) -> Call | None:
    """The call, if it fills a tensor with random numbers whatever that tensor held."""
    name, tensors = invocation.info.name, invocation.tensors
    fills = name in operators.DRAWING and (invocation.written or name.endswith("_like"))
    if not (fills and retention.is_large and len(tensors) == 1):
        return None
    like = tensors[0]
    if dispatch.is_weight(like) or dispatch.is_wrapper(like) or not dispatch.storage_key(like):
        return None
    if invocation.written and like.requires_grad:
        return None
    arguments = invocation.op, Geometry.of(like), like.dtype, like.device, *invocation.args[1:]
    return Call(synthetic.drawn, arguments, invocation.kwargs, (), random=invocation.random)


def casts_weight(invocation: Invocation, retention: Retention) -> bool:
    is_cast = invocation.info.name == "_to_copy"
    return is_cast and retention.is_large and dispatch.is_weight(invocation.tensors[0])


def follows(call: Call, retention: Retention) -> bool:
    """Whether a call compares live values, or reworks a constant that is on the tape."""
    derived = [value.maker >= 0 for value in call.inputs]
    if call.name in operators.COMPARING:
        return any(derived) or any(value.live for value in call.inputs)
    is_cheap = call.info.is_pointwise or (call.info.is_view and call.name != "as_strided")
    if retention.is_large and is_cheap and all(derived):
        return True
    return call.name in operators.MASK_ALGEBRA and any(derived)


def is_constant(call: Call, invocation: Invocation) -> bool:
    """Whether a call whose results are not live is one of these, and not one such as `argmax`."""
    if not any(value.live for value in call.inputs):
        return True
    return call.name in operators.COMPARING | operators.MASK_ALGEBRA and not invocation.written
