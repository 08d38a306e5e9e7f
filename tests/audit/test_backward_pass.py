import pytest
import torch
import torch.nn.functional as F
from audit.kit import ALL, BODY, Net, Programs, assert_clean, assert_found, audit, name_of
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg

pytestmark = pytest.mark.usefixtures("either_size")
programs = Programs()


@programs.faulty("gradient-hook", BODY, "gradient reversal")
def tensor_hook(net):
    h = net.hidden()
    h.register_hook(torch.neg)  # here
    return net.loss(h)


@programs.faulty("gradient-hook", {"body.weight"}, "gradient clipping")
def parameter_hook(net):
    net.body.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))  # here
    return net.loss()


@programs.faulty("gradient-hook", BODY)
def hook_that_edits_in_place(net):
    def halve(grad):
        grad.mul_(0.5)

    h = net.hidden()
    h.register_hook(halve)  # here
    return net.loss(h)


@programs.faulty("gradient-hook", BODY)
def module_hook(net):
    net.head.register_full_backward_hook(lambda module, given, _: (given[0] * 0,))  # here
    return net.loss()


@programs.faulty("gradient-hook", ALL)
def module_hook_before_backward(net):
    net.head.register_full_backward_pre_hook(lambda module, given: (given[0] * 3,))  # here
    return net.loss()


@programs.faulty("gradient-hook", BODY)
def node_hook(net):
    h = net.hidden()
    h.grad_fn.register_prehook(lambda grads: (grads[0].sign(),))  # here
    return net.loss(h)


@programs.faulty("gradient-hook", {"head.bias"})
def hook_after_accumulation(net):
    def centre(bias):
        bias.grad += 1  # here

    net.head.bias.register_post_accumulate_grad_hook(centre)
    return net.loss()


def dropped(h):
    return F.dropout(h.sin(), 0.5)


@programs.faulty("recompute", BODY)
def new_dropout_mask(net):
    h = checkpoint(dropped, net.hidden(), use_reentrant=False, preserve_rng_state=False)  # here
    return net.loss(checkpoint(torch.sin, h, use_reentrant=False))


@programs.faulty("recompute", BODY)
def new_dropout_mask_reentrant(net):
    h = checkpoint(dropped, net.hidden(), use_reentrant=True, preserve_rng_state=False)  # here
    return net.loss(h)


@programs.faulty("recompute", BODY)
def loop_variable_read_late(net):
    h = net.hidden()
    for scale in (0.5, 2.0):
        h = checkpoint(lambda u: (u * scale).sin(), h, use_reentrant=False)  # noqa: B023  # here
    return net.loss(h)


@programs.faulty("recompute", BODY)
def reentrant_without_an_input_that_requires_grad(net):
    return net.loss(checkpoint(net.body, net.x, use_reentrant=True))  # here


@programs.faulty("recompute", BODY)
def saved_tensors_compressed(net):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):  # here
        h = net.hidden()
    return net.loss(h)


@programs.faulty("recompute", {"body.weight"})
def input_buffer_reused(net):
    x = net.x.clone()
    loss = net.loss(net.body(x))
    x.data.normal_()  # here
    return loss


@programs.faulty("recompute", {"body.weight"})
def input_buffer_refilled_by_numpy(net):
    array = net.x.numpy().copy()
    loss = net.loss(net.body(torch.from_numpy(array)))  # here
    array[:] = 1
    return loss


@programs.faulty("recompute", BODY)
def weight_changed_after_use(net):
    loss = net.loss()
    net.head.weight.data.mul_(2)  # here
    return loss


@programs.faulty("recompute", BODY)
def backward_overwrites_a_saved_input(net):
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            ctx.u = u
            return u.square().sum()

        @staticmethod
        def backward(ctx, grad):
            return ctx.u.data.mul_(2 * grad)

    return Thrifty.apply(net.hidden())  # here


@programs.faulty("recompute", BODY)
def backward_edits_a_shared_gradient(net):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u):
            return 3 * u

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(3)

    h = net.hidden()
    return net.loss(h.sin() + Triple.apply(h))  # here


@programs.faulty("precision", BODY)
def underflow_in_float16(net):
    with torch.autocast("cpu", torch.float16):
        h = net.hidden()
    return 1e-8 * h.float().square().mean() + net.head.bias.sum() * 1e-8  # here


@programs.faulty("precision", BODY)
def overflow_in_float16(net):
    with torch.autocast("cpu", torch.float16):
        h = net.hidden()
    return 1e7 * h.float().square().sum()  # here


@programs.faulty("precision", BODY)
def root_of_zero(net):
    h = net.hidden()
    distances = (h[:, None] - h).square().sum(-1).sqrt()  # here
    return distances.mean()


@programs.faulty("precision", BODY)
def logarithm_in_a_discarded_branch(net):
    h = net.hidden()
    roots = h.sqrt()  # here
    return torch.where(h > 0, roots, 0).sum()


@programs.faulty("precision", {"body.weight"})
def long_sum_in_bfloat16(net):
    rows = F.embedding(torch.zeros(2000, dtype=torch.long), net.body.weight.bfloat16())  # here
    return rows.float().mean()


@programs.faulty("precision", BODY)
def underflow_in_float8(net):
    return 1e-4 * net.hidden().to(torch.float8_e4m3fn).float().square().sum()  # here


@programs.honest
def hooks_that_only_look(net):
    seen = []
    h = net.hidden()
    h.retain_grad()
    h.register_hook(seen.append)
    net.body.weight.register_hook(torch.clone)
    net.head.register_full_backward_hook(lambda module, given, _: seen.append(given))
    net.head.bias.register_post_accumulate_grad_hook(seen.append)
    return net.loss(h)


@programs.honest
def checkpoints_of_both_kinds(net):
    h = checkpoint(dropped, net.hidden(), use_reentrant=False)
    return checkpoint(lambda u: net.loss(dropped(u)), h, use_reentrant=True)


@programs.honest
def nested_checkpoints_with_a_shared_weight(net):
    def inner(u):
        return (u @ net.body.weight @ net.body.weight.T).sin()

    def outer(u):
        return checkpoint(inner, inner(u), use_reentrant=True)

    with torch.autocast("cpu", torch.bfloat16):
        return net.loss(checkpoint(outer, net.hidden(), use_reentrant=True))


@programs.honest
def saved_tensors_offloaded(net):
    with torch.autograd.graph.save_on_cpu():
        return net.loss()


@programs.honest
def overwrites_what_backward_does_not_need(net):
    h = net.body(net.x)
    loss = net.loss(h + 1)
    h.data.zero_()
    return loss


@programs.honest
def float16_with_a_loss_scale(net):
    with torch.autocast("cpu", torch.float16):
        return 1024 * net.loss()


@programs.honest
def faint_term_in_float16(net):
    with torch.autocast("cpu", torch.float16):
        h = net.hidden()
        return net.loss(h) + 1e-9 * h.float().square().mean()


def test_hook_from_before_the_audit_is_named_by_its_code():
    net = Net()

    def freeze_first_row(grad):
        return grad.index_fill(0, torch.tensor(0), 0)

    net.body.weight.register_hook(freeze_first_row)
    (finding,) = pg.audit(net.loss, net).findings
    assert (finding.line, finding.severity) == (
        freeze_first_row.__code__.co_firstlineno + 1,
        "warning",
    )
    assert finding.affected[0].box == ((0, 1), (0, 6))


@pytest.mark.parametrize("fault", programs.faults, ids=name_of)
def test_fault_is_reported_at_its_line(fault):
    assert_found(fault)


@pytest.mark.parametrize("program", programs.sound, ids=name_of)
def test_honest_program_has_no_findings(program):
    assert_clean(audit(program))
