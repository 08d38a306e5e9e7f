"""Audit the differentiable operators and modules in PyTorch's own test databases.

Usage: python benchmarks/operators.py [--dtype bfloat16] [--samples N] [NAME...]
"""

import argparse
import collections
import itertools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import phantomgrad as pg


def weighted_sum(result):
    generator = torch.Generator().manual_seed(0)
    parts = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    parts = [t if t.layout == torch.strided else t.to_dense() for t in parts]
    return sum((t * torch.randn(t.shape, generator=generator)).sum().real for t in parts)


def leaves(*trees):
    found = [t for t in tree_leaves(trees) if isinstance(t, torch.Tensor)]
    return [t for t in found if t.requires_grad and t.is_leaf]


def operator_cases(info, dtype):
    if info.supports_autograd and dtype in info.supported_backward_dtypes("cpu"):
        for s in info.sample_inputs("cpu", dtype, requires_grad=True):
            yield (
                lambda s=s: info.op(s.input, *s.args, **s.kwargs),
                leaves(s.input, s.args, s.kwargs),
            )


def module_cases(info, dtype):
    if dtype not in info.dtypes:
        return
    for s in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=True):
        if (given := s.forward_input) is not None:
            module = info.module_cls(*s.constructor_input.args, **s.constructor_input.kwargs).to(
                dtype
            )
            yield (
                lambda m=module, g=given: m(*g.args, **g.kwargs),
                leaves(given.args, given.kwargs, list(module.parameters())),
            )


def is_differentiable(compute, tensors):
    """Whether plain PyTorch gives this sample a finite loss and gradient."""
    try:
        loss = weighted_sum(compute())
        grads = torch.autograd.grad(loss, tensors, allow_unused=True)
    except Exception:
        return False
    return loss.isfinite() and all(g is None or g.to_dense().isfinite().all() for g in grads)


def outcome(cases, samples):
    """The worst result over an entry's samples, and its detail."""
    worst = None
    usable = (case for case in cases if is_differentiable(*case))
    for compute, tensors in itertools.islice(usable, samples):
        try:
            report = pg.audit(lambda compute=compute: weighted_sum(compute()), tensors)
        except Exception as error:
            return "crashed", repr(error)
        if not report.ok:
            return "flagged", f"{report.findings[0].rule}: {report.findings[0].proof}"
        if report.unchecked:
            worst = "unchecked", report.unchecked[0].reason
        worst = worst or ("checked", "")
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=4)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for title, infos, cases in (
        ("OpInfo", op_db, operator_cases),
        ("ModuleInfo", module_db, module_cases),
    ):
        counts = collections.Counter()
        for info in infos:
            name = getattr(info, "full_name", info.name)
            torch.manual_seed(0)
            if args.names and name not in args.names:
                continue
            if found := outcome(cases(info, getattr(torch, args.dtype)), args.samples):
                counts[found[0]] += 1
                if found[0] != "checked":
                    print(f"  {found[0]:9} {name}: {found[1][:170]}", flush=True)
        print(title, dict(counts))


if __name__ == "__main__":
    main()
