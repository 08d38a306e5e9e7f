"""Faults between the backward pass and the optimizer, each beside its repair."""

import pytest
import torch
import torch.nn.functional as F
from loop.loops import (
    adam,
    alarms,
    batches,
    check_pair,
    faults,
    loss_of,
    mlp,
    phantom,
    sgd,
    source,
    train_step,
    vanish,
    watched,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from phantomgrad._watch import snapshots

CASES = {}
fault = faults(CASES)


@fault("stale-gradient", "0.weight")
def never_cleared(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        if not faulty:
            optimizer.zero_grad()
        loss_of(model, batch).backward()  # culprit
        optimizer.step()
    return model


@fault("stale-gradient", "0.weight")
def no_longer_cleared_after_warm_up(faulty):
    optimizer = sgd(model := mlp(), lr=0.01)
    for step, batch in enumerate(batches(600)):
        loss_of(model, batch).backward()  # culprit
        sum(p.grad.norm() for p in model.parameters())
        optimizer.step()
        if step < 590 or not faulty:
            optimizer.zero_grad(set_to_none=False)
    return model


@fault("stale-gradient", "2.weight")
def second_optimizer_not_cleared(faulty):
    model = mlp()
    body, head = adam(model[0]), sgd(model[2])
    for batch in batches():
        body.zero_grad()
        if not faulty:
            head.zero_grad()
        loss_of(model, batch).backward()  # culprit
        body.step()
        head.step()
    return model


@fault("stale-gradient", "temperature")
def model_cleared_but_not_the_loss_parameter(faulty):
    model, temperature = mlp(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
    for x, y in batches():
        (model if faulty else optimizer).zero_grad()
        F.cross_entropy(model(x) / temperature, y).backward()  # culprit
        optimizer.step()
    return model


@fault("stale-gradient", "weight")
def idle_head_keeps_its_gradient(faulty):
    heads = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])
    optimizer = sgd(heads)
    for step, batch in enumerate(batches()):
        head = heads[step % 2]
        (head if faulty else heads).zero_grad()
        loss_of(head, batch).backward()
        optimizer.step()  # culprit
    return heads


@fault("stale-gradient", "0.weight")
def frozen_layer_keeps_a_gradient_of_zeros(faulty):
    optimizer = adam(model := mlp())
    for step, batch in enumerate(batches()):
        model[0].requires_grad_(step < 6)
        optimizer.zero_grad(set_to_none=not faulty)  # culprit
        loss_of(model, batch).backward()
        optimizer.step()
    return model


@fault("stale-gradient", "0.weight")
def stepped_twice(faulty):
    optimizer = sgd(model := mlp())
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        if faulty:
            optimizer.step()  # culprit
    return model


@fault("stale-gradient", "critic.0.weight")
def actor_loss_left_in_the_critic(faulty):
    actor, critic = mlp(8, 2), mlp(10, 1)
    acting, judging = adam(actor), adam(critic)
    for x, _ in batches():
        if not faulty:
            judging.zero_grad()
        critic(torch.randn(16, 10)).square().mean().backward()  # culprit
        judging.step()
        judging.zero_grad()
        (-critic(torch.cat([x, actor(x)], 1)).mean()).backward()
        acting.step()
        acting.zero_grad()
    return critic


@fault("stale-gradient", "discriminator.0.weight")
def generator_first_and_nothing_cleared_between(faulty):
    generator, discriminator = mlp(8, 8), mlp(8, 1)
    making, judging = adam(generator), adam(discriminator)
    for real, _ in batches():
        making.zero_grad()
        judging.zero_grad()
        fake = generator(torch.randn(16, 8))
        F.softplus(-discriminator(fake)).mean().backward()
        making.step()
        if not faulty:
            judging.zero_grad()
        loss = F.softplus(discriminator(fake.detach())) + F.softplus(-discriminator(real))
        loss.mean().backward()  # culprit
        judging.step()
    return discriminator


@fault("stale-gradient", "0.weight")
def closure_does_not_clear(faulty):
    model, (batch,) = mlp(), batches(1)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4)

    def closure():
        if not faulty:
            optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()  # culprit
        return loss

    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(closure)
    return model


@fault("stale-gradient", "0.weight")
def not_cleared_inside_a_reentrant_checkpoint(faulty):
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        (model[2] if faulty else model).zero_grad()
        x = x.clone().requires_grad_()
        hidden = torch.utils.checkpoint.checkpoint(model[:2], x, use_reentrant=True)
        F.cross_entropy(model[2](hidden), y).backward()  # culprit
        optimizer.step()
    return model


@fault("stale-gradient", "0.weight")
def skipped_step_leaves_its_gradient(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches()):
        loss_of(model, batch).backward()  # culprit
        if step != 6:
            optimizer.step()
        if step != 6 or not faulty:
            optimizer.zero_grad()
    return model


@fault("stale-gradient", "0.weight")
def tail_of_an_epoch_leaks_into_the_next(faulty):
    optimizer, data = sgd(model := mlp()), batches(10)
    for _ in range(3):
        for index, batch in enumerate(data, start=1):
            (loss_of(model, batch) / 4).backward()  # culprit
            if index % 4 == 0 or (index == len(data) and not faulty):
                optimizer.step()
                optimizer.zero_grad()
    return model


@fault("stale-gradient", "0.weight")
def saliency_map_between_steps(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches()):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 3:
            model(torch.randn(1, 8, requires_grad=True)).max().backward()  # culprit
            if not faulty:
                optimizer.zero_grad()
    return model


@fault("gradient-edit", "0.weight")
def cleared_between_backward_and_step(faulty):
    optimizer = adam(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if faulty:
            optimizer.zero_grad()  # culprit
        optimizer.step()
    return model


@fault("gradient-edit", "0.weight")
def cleared_before_every_microbatch(faulty):
    optimizer = sgd(model := mlp())
    for index, batch in enumerate(batches(24)):
        if faulty or index % 4 == 0:
            optimizer.zero_grad(set_to_none=False)  # culprit
        (loss_of(model, batch) / 4).backward()
        if index % 4 == 3:
            optimizer.step()
    return model


@fault("gradient-edit", "0.weight")
def last_partial_window_dropped(faulty):
    optimizer, data = sgd(model := mlp()), batches(10)
    for _ in range(3):
        optimizer.zero_grad()  # culprit
        for index, batch in enumerate(data, start=1):
            (loss_of(model, batch) / 4).backward()
            if index % 4 == 0 or (index == len(data) and not faulty):
                optimizer.step()
                optimizer.zero_grad()
    return model


@fault("gradient-edit", "2.weight")
def cleared_before_the_second_optimizer(faulty):
    model = mlp()
    body, head = sgd(model[0]), sgd(model[2])
    for batch in batches():
        loss_of(model, batch).backward()
        body.step()
        (model if faulty else body).zero_grad()  # culprit
        head.step()
        head.zero_grad()
    return model


@fault("gradient-edit", "0.weight")
def noise_added_through_data(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for p in model.parameters():
            if faulty and p.grad is not None:
                p.grad.data.add_(0.01 * torch.randn_like(p))  # culprit
        optimizer.step()
    return model


@fault("gradient-edit", "0.weight")
def negated_through_a_list(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        gradients = [p.grad for p in model.parameters()]
        torch._foreach_mul_(gradients, -1.0 if faulty else 1.0)  # culprit
        optimizer.step()
    return model


@fault("gradient-edit", "weight")
def one_row_of_a_large_table_masked_late(faulty):
    optimizer = sgd(table := nn.Embedding(5000, 16))
    for step in range(60):
        optimizer.zero_grad()
        table(torch.arange(1200, 1300)).square().mean().backward()
        if faulty and step == 50:
            table.weight.grad[1234, 3] = 0  # culprit
        optimizer.step()
    return table


@fault("gradient-edit", "0.weight")
def averaged_twice(faulty):
    optimizer = sgd(model := mlp())
    for index, batch in enumerate(batches(24), start=1):
        (loss_of(model, batch) / (4 if faulty else 1)).backward()
        if index % 4 == 0:
            for p in model.parameters():
                p.grad /= 4  # culprit
            optimizer.step()
            optimizer.zero_grad()
    return model


@fault("gradient-edit", "0.weight")
def clipped_at_every_microbatch(faulty):
    optimizer = sgd(model := mlp())
    for index, batch in enumerate(batches(24), start=1):
        (loss_of(model, batch) / 4).backward()
        if faulty or index % 4 == 0:
            clip_grad_norm_(model.parameters(), 0.05)  # culprit
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


@fault("gradient-edit", "0.weight")
def clipped_to_a_norm_of_zero(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.0 if faulty else 0.1)  # culprit
        optimizer.step()
    return model


@fault("gradient-edit", "0.weight")
def clipped_by_value_before_unscaling(faulty):
    optimizer, scaler = adam(model := mlp(), fused=True), torch.amp.GradScaler("cpu")
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        if not faulty:
            scaler.unscale_(optimizer)
        clip_grad_value_(model.parameters(), 0.05)  # culprit
        scaler.step(optimizer)
        scaler.update()
    return model


@fault("gradient-edit", "0.weight")
def clipped_before_a_static_scale_is_removed(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        (1024 * loss_of(model, batch)).backward()
        if faulty:
            clip_grad_norm_(model.parameters(), 1.0)  # culprit
        for p in model.parameters():
            p.grad.div_(1024)
        optimizer.step()
    return model


@fault("gradient-edit", "0.weight")
def stepped_past_the_scaler(faulty):
    optimizer, scaler = adam(model := mlp()), torch.amp.GradScaler("cpu")
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        if faulty:
            optimizer.step()  # culprit
        else:
            scaler.step(optimizer)
            scaler.update()
    return model


@fault("gradient-edit", "0.weight")
def second_loss_not_scaled(faulty):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu")
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        penalty = model(batch[0]).square().mean()
        (penalty if faulty else scaler.scale(penalty)).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()
    return model


@fault("gradient-edit", "0.weight")
def unscaled_again_by_hand(faulty):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu")
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        for p in model.parameters() if faulty else ():
            p.grad /= scaler.get_scale()  # culprit
        scaler.step(optimizer)
        scaler.update()
    return model


@fault("gradient-edit", "0.weight")
def edited_in_an_optimizer_hook(faulty):
    def sparsify(*_):
        gradient = model[0].weight.grad
        gradient.mul_(gradient.abs() > 0.01)  # culprit

    optimizer = sgd(model := mlp())
    if faulty:
        optimizer.register_step_pre_hook(sparsify)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def long_loop(model, before=lambda step: None, loss=lambda step, value: value):
    """A loop that has long been routine when `before` or `loss` does something new."""
    optimizer = sgd(model)
    for step, batch in enumerate(batches(40)):
        optimizer.zero_grad()
        before(step)
        loss(step, loss_of(model, batch)).backward()
        optimizer.step()
    return model


@fault("gradient-edit", "0.bias")
def seeded_once_before_backward(faulty):
    def seed(step):
        if step == 30:
            model[0].bias.grad = torch.full((16,), 0.5 * faulty)  # culprit

    return long_loop(model := mlp(), seed)


@fault("gradient-edit", "0.weight")
def negated_once_after_accumulation(faulty):
    def negate(weight):
        if len(steps) == 30:
            weight.grad.data.mul_(-1 if faulty else 1)  # culprit

    model, steps = mlp(), []
    model[0].weight.register_post_accumulate_grad_hook(negate)
    return long_loop(model, steps.append)


@fault("gradient-edit", "knob")
def plain_tensor_edited_after_accumulation(faulty):
    def shift(tensor):
        tensor.grad.add_(float(faulty))

    knob = torch.ones(8, requires_grad=True)
    knob.register_post_accumulate_grad_hook(shift)
    optimizer = torch.optim.SGD([knob], lr=0.01)
    for x, _ in batches():
        optimizer.zero_grad()
        (knob * x).square().mean().backward()
        optimizer.step()  # culprit
    return [knob]


@fault("gradient-edit", "0.weight")
def amplified_once(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(40)):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if step == 30:
            model[0].weight.grad *= 7 if faulty else 0.7  # culprit
        optimizer.step()
    return model


def clipped_under_a_scale(scale, faulty):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu", init_scale=scale)
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        clip_grad_norm_(model.parameters(), 10.0 if faulty else 0.137 * scale)  # culprit
        scaler.step(optimizer)
        scaler.update()
    return model


@fault("gradient-edit", "0.weight")
def clipped_before_unscaling_by_1000(faulty):
    return clipped_under_a_scale(1000.0 * 64, faulty)


@fault("gradient-edit", "0.weight")
def clipped_before_unscaling_by_1024(faulty):
    return clipped_under_a_scale(1024.0 * 64, faulty)


def two_tasks(combine, by_backward):
    optimizer = sgd(model := mlp())
    parameters = list(model.parameters())
    for batch in batches():
        parts = []
        for loss in (loss_of(model, batch), model(batch[0]).square().sum(1).mean()):
            if by_backward:
                optimizer.zero_grad()
                loss.backward()
                parts.append([p.grad.clone() for p in parameters])
            else:
                parts.append(torch.autograd.grad(loss, parameters))
        for p, first, second in zip(parameters, *parts, strict=True):
            p.grad = combine(first, second)  # culprit
        optimizer.step()
    return model


def projected(first, second):
    return first + second - (first * second).sum() / second.square().sum() * second


@fault("gradient-edit", "0.weight")
def surgery_on_gradients_from_autograd_grad(faulty):
    return two_tasks(projected if faulty else torch.add, by_backward=False)


@fault("gradient-edit", "0.weight")
def surgery_on_gradients_that_are_read_and_cleared(faulty):
    return two_tasks(projected if faulty else lambda a, b: (a + b) / 2, by_backward=True)


def test_surgery_is_named_and_can_be_allowed():
    (finding,) = alarms(watched(two_tasks, projected, False))
    assert finding.technique == "gradient-surgery"
    assert watched(two_tasks, projected, False, allow=["gradient-surgery"]).ok


def assigned(gradients_of, term=lambda weight: 0, edit=lambda gradient: gradient):
    optimizer = sgd(model := mlp())
    for x, y in batches():

        def loss(named, x=x, y=y):
            output = torch.func.functional_call(model, named, x)
            return F.cross_entropy(output, y) + term(named["0.weight"])

        for name, gradient in gradients_of(loss, dict(model.named_parameters())).items():
            model.get_parameter(name).grad = edit(gradient)  # culprit
        optimizer.step()
    return model


def by_autograd_grad(loss, named):
    return dict(zip(named, torch.autograd.grad(loss(named), [*named.values()]), strict=True))


def by_transform(loss, named):
    return torch.func.grad(loss)({name: p.detach() for name, p in named.items()})


@pytest.mark.parametrize("gradients_of", [by_autograd_grad, by_transform])
def test_gradients_that_are_assigned_by_hand_are_followed(gradients_of):
    report = watched(assigned, gradients_of)
    assert (report.ok, report.complete) == (True, True), str(report)
    assert report.coverage["gradient"] == report.coverage["optimizer"] == 1
    assert [f.rule for f in alarms(watched(assigned, gradients_of, phantom))] == ["rounding"]
    (edited,) = alarms(watched(assigned, gradients_of, lambda _: 0, torch.neg))
    assert (edited.rule, "# culprit" in source(edited)) == ("gradient-edit", True)


def test_a_single_number_that_is_assigned_is_not_taken_for_a_stale_one():
    def train():
        optimizer = sgd(model := nn.Linear(4, 1))
        for _ in range(4):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return model

    report = watched(train)
    assert not alarms(report)
    assert not report.ok  # nothing says where those gradients came from


def hooked(attach, change):
    def hook(gradient):
        return change(gradient, len(steps) % 17 == 0)

    model, steps = mlp(), []
    attach(model, hook)
    return long_loop(model, steps.append)


def on_a_parameter(model, hook):
    model[0].bias.register_hook(hook)  # culprit


def on_an_activation(model, hook):
    model[1].register_forward_hook(lambda *io: io[2].register_hook(hook) and None)  # culprit


def on_a_module(model, hook):
    model[2].register_full_backward_hook(lambda _, into, __: (hook(into[0]),))  # culprit


@pytest.mark.parametrize("attach", [on_a_parameter, on_an_activation, on_a_module])
def test_a_hook_that_acts_between_audits_is_found(attach):
    (finding,) = alarms(watched(hooked, attach, lambda g, acts: g + 1 if acts else g))
    assert (finding.rule, finding.step, "0.bias" in finding.params) == ("gradient-hook", 16, True)
    assert "# culprit" in source(finding)
    harmless = watched(hooked, attach, lambda g, acts: g.clone() if acts else g)
    assert (harmless.ok, harmless.complete) == (True, True)


def nan_at(bad):
    def loss(step, value):
        return value + ((step != bad) * value).sqrt()

    return long_loop(mlp(), loss=loss)


@pytest.mark.parametrize("is_free", [True, False], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("step", [20, 39])
def test_a_nan_gradient_is_an_error_at_its_step(monkeypatch, step, is_free):
    monkeypatch.setattr(snapshots, "is_free", lambda _: is_free)
    assert [(f.rule, f.step) for f in alarms(watched(nan_at, step))] == [("nan-gradient", step)]
    assert watched(nan_at, None).ok


def test_a_write_through_an_old_alias_is_not_passed_as_clean():
    def train():
        optimizer = sgd(model := mlp())
        weights = list(model.state_dict().values())
        for step, batch in enumerate(batches(30)):
            train_step(model, optimizer, batch)
            if step == 20:
                torch._foreach_neg_(weights)
        return model

    assert [entry.step for entry in watched(train).unchecked] == [21]


def padded(length):
    tokens = torch.randint(10, (4, 12))
    return tokens, tokens.masked_fill(torch.arange(12) >= length, -100)


@fault("uneven-accumulation", "0.weight")
def token_means_with_label_smoothing(faulty):
    optimizer = sgd(model := nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10)))
    for _ in range(4):
        optimizer.zero_grad()
        for tokens, labels in (padded(2), padded(12), padded(6)):
            loss = F.cross_entropy(model(tokens).mT, labels, label_smoothing=0.1)
            (loss / 3 if faulty else loss * (labels >= 0).sum() / 80).backward()  # culprit
        optimizer.step()
    return model


@fault("uneven-accumulation", "0.weight")
def masked_means(faulty):
    optimizer = sgd(model := mlp(8, 1))
    for _ in range(4):
        masks = [torch.arange(16) < length for length in (3, 16, 9)]
        optimizer.zero_grad()
        for mask in masks:
            errors = model(torch.randn(16, 8)).squeeze(1).square() * mask
            count = 3 * mask.sum() if faulty else sum(m.sum() for m in masks)
            (errors.sum() / (count + 1e-8)).backward()  # culprit
        optimizer.step()
    return model


@fault("uneven-accumulation", "0.weight")
def batch_split_with_a_remainder(faulty):
    optimizer = sgd(model := mlp())
    for x, _ in batches(size=20):
        optimizer.zero_grad()
        for chunk in x.split(8):
            loss = F.mse_loss(model(chunk), chunk[:, :3])
            (loss * (1 / 3 if faulty else len(chunk) / 20)).backward()  # culprit
        optimizer.step()
    return model


@pytest.mark.parametrize("name", CASES)
def test_fault_is_named_at_its_line_and_its_repair_is_clean(name):
    check_pair(*CASES[name])


def test_passes_from_one_line_are_each_audited_for_their_own_optimizer():
    def alternate(extra):
        model = mlp()
        optimizers = sgd(model[2]), sgd(model[0])
        for x, y in batches(6):
            for optimizer in optimizers:
                optimizer.zero_grad()
                (loss_of(model, (x, y)) + extra(model[0].bias).sum()).backward()
                optimizer.step()
        return model

    honest = watched(alternate, torch.square)
    assert (honest.ok, honest.coverage["gradient"]) == (True, 1), str(honest)
    assert [finding.rule for finding in alarms(watched(alternate, vanish))] == ["rounding"]
