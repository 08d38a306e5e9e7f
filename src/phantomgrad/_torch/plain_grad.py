"""`torch.func.grad` by ordinary autograd, since a transform hides its graph from the recorder."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from phantomgrad._torch import loop_nodes


def differentiate(
    real: Any, function: Any, place: int, has_aux: bool, args: Any, kwargs: Any, on_leaf: Any
) -> Any:
    """What `grad_and_value` computes, from one call of the function, on a tape that can be seen."""
    leaves, layout = tree_flatten(args[place]) if -len(args) <= place < len(args) else ([], None)
    if layout is None or not all(type(t) is Tensor and t.is_floating_point() for t in leaves):
        return real(function, place, has_aux, args, kwargs)
    with loop_nodes.unseen():
        originals, leaves = leaves, [leaf.clone().requires_grad_() for leaf in leaves]
    for leaf, original in zip(leaves, originals, strict=True):
        on_leaf(leaf, original)
    arguments = list(args)
    arguments[place] = layout.unflatten(leaves)
    with torch.enable_grad():
        result = function(*arguments, **kwargs)
        value = result[0] if has_aux else result
        if not (isinstance(value, Tensor) and value.requires_grad and not value.dim()):
            return real(lambda *_, **__: result, place, has_aux, args, kwargs)
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    with loop_nodes.unseen():
        return layout.unflatten(gradients), tree_map_only(Tensor, Tensor.detach, result)
