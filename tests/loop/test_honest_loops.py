"""Ordinary practice raises no alarm, and trains to the same weights as it does unwatched."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from loop.loops import adam, batches, loss_of, mlp, sgd, train_step, watched
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations, prune
from torch.optim import swa_utils
from torch.utils.flop_counter import FlopCounterMode

LOOPS = {}


def honest(note=None, *, complete=True):
    def register(train):
        LOOPS[train.__name__] = (train, note, complete)
        return train

    return register


def between(edit, loss=loss_of, microbatches=1):
    """A loop that calls `edit` on the parameters between backward and the step."""
    optimizer = sgd(model := mlp())
    for index, batch in enumerate(batches(12 * microbatches), start=1):
        loss(model, batch).backward()
        if index % microbatches == 0:
            edit(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
    return model


def after(action, steps=16):
    """A loop that calls `action` with the step and the model after each step."""
    optimizer = adam(model := mlp())
    for step, batch in enumerate(batches(steps)):
        train_step(model, optimizer, batch)
        action(step, model)
    return model


@honest()
def forward_mode_derivative_in_the_loss():
    """It calls Python in the middle of an operation, where no mode may leave the stack."""

    def loss(model, batch):
        scores, slopes = torch.func.jvp(model, batch[:1], (torch.ones(16, 8),))
        return F.cross_entropy(scores, batch[1]) + slopes.square().mean()

    return between(lambda _: None, loss)


@honest()
def gradient_that_arrives_in_another_layout():
    weight = nn.Parameter(torch.randn(1000, 300))
    optimizer, scales = torch.optim.SGD([weight], 0.1), torch.randn(300, 1000).exp()
    for _ in range(4):
        optimizer.zero_grad()
        (weight.T.contiguous() * scales).mean().backward()
        optimizer.step()
    return [weight]


@honest("clipped by norm")
def clipping_by_norm():
    return between(lambda parameters: clip_grad_norm_(parameters, 0.1))


@honest("clipped by norm")
def clipping_each_tensor():
    return between(lambda parameters: [clip_grad_norm_(p, 0.05) for p in parameters])


@honest("clipped by value")
def clipping_by_value():
    return between(lambda parameters: clip_grad_value_(parameters, 0.01))


@honest("clipped by value")
def clamping_by_hand():
    return between(lambda parameters: [p.grad.data.clamp_(-0.01, 0.01) for p in parameters])


@honest("clipped by norm")
def clipping_by_hand():
    def clip(parameters):
        norm = torch.sqrt(sum(p.grad.square().sum() for p in parameters))
        if norm > 0.1:
            for p in parameters:
                p.grad[:] *= 0.1 / norm

    return between(clip)


@honest("divided by a count")
def averaging_after_accumulation():
    return between(lambda parameters: [p.grad.div_(3) for p in parameters], microbatches=3)


@honest("divided by a count")
def dividing_a_sum_by_its_tokens():
    def total(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    return between(lambda parameters: [p.grad.div_(32) for p in parameters], total, 2)


@honest("weight decay")
def decay_added_to_the_gradient():
    return between(lambda parameters: [p.grad.add_(p.data, alpha=0.01) for p in parameters])


@honest("weight decay")
def decay_applied_to_the_weights():
    return between(lambda parameters: [p.data.mul_(1 - 1e-3) for p in parameters])


@honest("unscaled")
def scaler_with_overflows_accumulation_and_two_optimizers():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
    optimizers = [torch.optim.AdamW(model[0].parameters(), fused=True), sgd(model[2])]
    for index, batch in enumerate(batches(40), start=1):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model, batch) / 2
        scaler.scale(loss).backward()
        if index % 2 == 0:
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad(set_to_none=False)
            scaler.update()
    return model


@honest("short last batch")
def accumulation_with_a_short_last_batch():
    optimizer, ((x, y),) = sgd(model := mlp()), batches(1, size=90)
    for _ in range(3):
        for index, batch in enumerate(zip(x.split(16), y.split(16), strict=True), start=1):
            (loss_of(model, batch) / 2).backward()
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


@honest()
def labelled_and_unlabelled_losses_of_different_sizes():
    optimizer = sgd(model := mlp())
    for batch in batches():
        for p in model.parameters():
            if p.grad is not None:
                p.grad.data.zero_()
        loss_of(model, batch).backward()
        model(torch.randn(50, 8)).square().mean().backward()
        optimizer.step()
    return model


@honest()
def accumulation_that_ramps_up_and_a_lazy_penalty():
    optimizer = sgd(model := mlp())
    for step in range(12):
        if step % 4 == 2:
            model[0].weight.square().sum().backward()
        for batch in batches(1 + step // 5):
            loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@honest()
def dry_run_and_skipped_batches():
    optimizer, data = sgd(model := mlp()), batches(20)
    loss_of(model, data[0]).backward()
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if step not in (5, 6, 13):
            optimizer.step()
    return model


@honest()
def schedule_from_zero_to_zero():
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), lr=1e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min(s**4 / 1e4, 0.4 ** (s - 10))
    )
    for batch in batches(30):
        train_step(model, optimizer, batch)
        schedule.step()
    return model


@honest("divided by a count")
def scaler_then_division_by_tokens_then_clipping():
    optimizer, scaler = adam(model := mlp()), torch.amp.GradScaler("cpu")
    for step in range(8):
        sizes = (3 + step, 16)
        for x, y in (batches(1, size)[0] for size in sizes):
            scaler.scale(F.cross_entropy(model(x), y, reduction="sum")).backward()
        scaler.unscale_(optimizer)
        torch._foreach_div_([p.grad for p in model.parameters()], sum(sizes))
        clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@honest()
def bad_batches_skipped_after_a_look_at_the_norm():
    optimizer = sgd(model := mlp())
    for step, (x, y) in enumerate(batches(16)):
        loss_of(model, (x / (step % 5 != 4), y)).backward()
        if clip_grad_norm_(model.parameters(), 0.1).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return model


@honest()
def layer_frozen_and_thawed_on_the_way():
    optimizer = adam(model := mlp())
    for step, batch in enumerate(batches(18)):
        model[0].requires_grad_(not 6 <= step < 12)
        train_step(model, optimizer, batch)
    return model


@honest()
def penalty_added_to_the_last_microbatch():
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(20)):
        penalty = (1e-3 * model[0].weight.square()).sum() if step % 2 else 0
        ((loss_of(model, batch) + penalty) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@honest()
def input_optimized_through_a_model_that_is_not_frozen():
    model, picture = mlp(), torch.randn(4, 8, requires_grad=True)
    optimizer = torch.optim.Adam([picture], lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        model(picture.tanh()).square().mean().backward()
        optimizer.step()
    return [picture]


@honest()
def generator_that_joins_after_a_warm_up():
    generator, critic = mlp(8, 8), mlp(8, 1)
    making, judging = adam(generator), adam(critic)
    for step, (real, _) in enumerate(batches(14)):
        judging.zero_grad()
        (critic(generator(real.flip(0))).mean() - critic(real).mean()).backward()
        judging.step()
        if step > 7:
            making.zero_grad()
            (-critic(generator(real)).mean()).backward()
            making.step()
    return generator


@honest()
def resumed_with_the_optimizers_state():
    optimizer = adam(model := mlp())
    for step, batch in enumerate(batches(18)):
        train_step(model, optimizer, batch)
        if step % 6 == 5:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            optimizer = adam(model := mlp())
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
    return model


@honest()
def momentum_encoder_updated_inside_the_forward_pass():
    optimizer = sgd(query := mlp())
    key = copy.deepcopy(query).requires_grad_(False)
    for x, _ in batches():
        asked = query(x)
        with torch.no_grad():
            for old, new in zip(key.parameters(), query.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data
        optimizer.zero_grad()
        F.cross_entropy(asked @ key(x + 0.1).T, torch.arange(16)).backward()
        optimizer.step()
    return query


@honest()
def policy_updated_several_times_on_one_rollout():
    optimizer = adam(policy := mlp())
    for x, action in batches(4):
        with torch.no_grad():
            old = policy(x).log_softmax(1).gather(1, action[:, None])
        for _ in range(4):
            ratio = (policy(x).log_softmax(1).gather(1, action[:, None]) - old).exp()
            optimizer.zero_grad()
            (-ratio.clamp(0.8, 1.2) * x[:, :1]).mean().backward()
            optimizer.step()
    return policy


@honest()
def inner_loop_of_meta_learning():
    optimizer = adam(model := mlp())
    for batch, other in zip(batches(), batches(), strict=True):
        named = dict(model.named_parameters())
        slopes = torch.autograd.grad(loss_of(model, batch), [*named.values()], create_graph=True)
        fast = {name: p - 0.1 * s for (name, p), s in zip(named.items(), slopes, strict=True)}
        optimizer.zero_grad()
        F.cross_entropy(torch.func.functional_call(model, fast, other[0]), other[1]).backward()
        optimizer.step()
    return model


@honest()
def gradient_norm_of_each_loss_logged():
    optimizer = sgd(model := mlp())
    for batch in batches():
        loss = loss_of(model, batch)
        torch.autograd.grad(loss, model[2].weight, retain_graph=True)[0].norm()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@honest()
def backward_carried_across_a_cut_by_hand():
    optimizer = sgd(model := mlp())
    for x, y in batches():
        optimizer.zero_grad()
        hidden = model[0](x)
        cut = hidden.detach().requires_grad_()
        F.cross_entropy(model[1:](cut), y).backward()
        hidden.backward(cut.grad)
        optimizer.step()
    return model


@honest()
def term_at_equilibrium_while_the_weights_slide():
    optimizer = torch.optim.SGD([w := torch.tensor([3.0, -2.0], requires_grad=True)], lr=0.25)
    for _ in range(8):
        optimizer.zero_grad()
        ((w.sum() - 1).square() + (w * torch.tensor([0.5, 0.0])).sum()).backward()
        optimizer.step()
    return [w]


@honest()
def averaged_model():
    optimizer = sgd(model := mlp())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for batch in batches():
        train_step(model, optimizer, batch)
        average.update_parameters(model)
    model.load_state_dict(average.module.state_dict())
    return model


@honest()
def average_swapped_in_for_evaluation():
    average = {}

    def evaluate(step, model):
        for p in model.parameters():
            average[p] = 0.9 * average.get(p, p.data) + 0.1 * p.data
        for _ in range(2 * (step % 3 == 2)):
            for p in model.parameters():
                p.data, average[p] = average[p], p.data
            with torch.inference_mode():
                model(torch.randn(4, 8))

    return after(evaluate)


@honest()
def mean_teacher():
    optimizer = sgd(student := mlp())
    teacher = copy.deepcopy(student)
    for x, y in batches():
        with torch.no_grad():
            target = teacher(x + 0.1)
        optimizer.zero_grad()
        (loss_of(student, (x, y)) + F.mse_loss(student(x), target)).backward()
        optimizer.step()
        for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
            mixed = 0.9 * old.data + 0.1 * new.data
            old.data = mixed
    return student


@honest()
def teacher_kept_as_plain_tensors():
    optimizer = sgd(student := mlp())
    teacher = {name: p.detach().clone() for name, p in student.named_parameters()}
    for x, y in batches():
        target = torch.func.functional_call(student, teacher, x + 0.1)
        optimizer.zero_grad()
        (loss_of(student, (x, y)) + F.mse_loss(student(x), target)).backward()
        optimizer.step()
        for name, p in student.named_parameters():
            teacher[name].lerp_(p.detach(), 0.1)
    return student


@honest()
def q_learning_with_a_target_network():
    optimizer = adam(online := mlp())
    target = copy.deepcopy(online)
    for step, (x, action) in enumerate(batches()):
        with torch.no_grad():
            best = online(x + 1).argmax(1, keepdim=True)
            wanted = 1 + 0.9 * target(x + 1).gather(1, best)
        optimizer.zero_grad()
        F.smooth_l1_loss(online(x).gather(1, action[:, None]), wanted).backward()
        optimizer.step()
        if step % 2 == 0:
            target.load_state_dict(online.state_dict())
    return online


@honest()
def anchor_taken_before_training():
    optimizer = sgd(model := mlp())
    anchor, data = nn.utils.parameters_to_vector(model.parameters()).detach(), batches()
    with torch.no_grad():
        soft = [model(x) + 1 for x, _ in data]
    for (x, _), target in zip(data, soft, strict=True):
        optimizer.zero_grad()
        drift = nn.utils.parameters_to_vector(model.parameters()) - anchor
        (F.mse_loss(model(x), target) + drift.square().sum()).backward()
        optimizer.step()
    return model


@honest()
def gan_with_a_gradient_penalty_and_five_critic_steps():
    generator, critic = mlp(8, 8), mlp(8, 1)
    making, judging = adam(generator), adam(critic)
    for step, (real, _) in enumerate(batches(20), start=1):
        fake = generator(torch.randn(16, 8)).detach()
        point = torch.lerp(real, fake, 0.5).requires_grad_()
        (slope,) = torch.autograd.grad(critic(point).sum(), point, create_graph=True)
        judging.zero_grad(set_to_none=False)
        (critic(fake).mean() - critic(real).mean() + slope.square().mean()).backward()
        judging.step()
        if step % 5 == 0:
            making.zero_grad()
            (-critic(generator(torch.randn(16, 8))).mean()).backward()
            making.step()
    return generator


@honest()
def gan_that_shares_one_forward_pass():
    generator, discriminator = mlp(8, 8), mlp(8, 1)
    making, judging = adam(generator), adam(discriminator)
    for real, _ in batches():
        fake = generator(torch.randn(16, 8))
        discriminator.zero_grad()
        F.softplus(-discriminator(real)).mean().backward()
        F.softplus(discriminator(fake.detach())).mean().backward()
        judging.step()
        generator.zero_grad()
        F.softplus(-discriminator(fake)).mean().backward()
        making.step()
    return generator


@honest()
def shared_trunk_with_an_optimizer_for_each_head():
    trunk, heads = mlp(8, 8), [nn.Linear(8, 3), nn.Linear(8, 1)]
    optimizers = [sgd(module) for module in (*heads, trunk)]
    for x, y in batches():
        for optimizer in optimizers:
            optimizer.zero_grad()
        F.cross_entropy(heads[0](trunk(x)), y).backward()
        optimizers[0].step()
        heads[1](trunk(x)).square().mean().backward()
        optimizers[1].step()
        optimizers[2].step()
    return trunk


@honest()
def optimizers_with_different_periods():
    model = mlp()
    slow, fast = sgd(model[0]), sgd(model[2])
    for step, batch in enumerate(batches(24), start=1):
        train_step(model, fast, batch)
        if step % 6 == 0:
            slow.step()
            slow.zero_grad()
    return model


@honest()
def head_first_and_then_everything():
    model = mlp()
    for trained in (model[2], model):
        optimizer = adam(trained)
        for batch in batches(6):
            train_step(model, optimizer, batch)
    return model


@honest()
def line_search_in_a_closure():
    model, (batch,) = mlp(), batches(1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(closure)
    return model


class Sharpness(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.1)

    @torch.no_grad()
    def climb(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["nudge"] = 0.05 * p.grad
            p.add_(self.state[p]["nudge"])
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(self.state[p]["nudge"])
        self.base.step()
        self.zero_grad()

    def step(self, closure):
        self.climb()
        closure()
        self.descend()


@honest()
def sharpness_aware_in_two_calls():
    optimizer = Sharpness((model := mlp()).parameters())
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.climb()
        loss_of(model, batch).backward()
        optimizer.descend()
    return model


@honest()
def sharpness_aware_with_a_closure():
    optimizer = Sharpness((model := mlp()).parameters())
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
    return model


class Lookahead:
    def __init__(self, inner):
        self.inner, self.slow = inner, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        for p in self.inner.param_groups[0]["params"]:
            p.data.copy_(self.slow.setdefault(p, p.data.clone()).lerp_(p.data, 0.5))


@honest()
def wrapper_around_an_optimizer():
    optimizer = Lookahead(sgd(model := mlp()))
    for batch in batches():
        train_step(model, optimizer, batch)
    return model


@honest()
def truncated_backpropagation_through_time():
    model = nn.ModuleList([nn.GRU(8, 8), nn.Linear(8, 3)])
    optimizer, hidden = adam(model), None
    for x, y in batches():
        output, hidden = model[0](x, None if hidden is None else hidden.detach())
        optimizer.zero_grad()
        F.cross_entropy(model[1](output), y).backward()
        optimizer.step()
    return model


@honest()
def recurrent_state_detached_before_the_step():
    model = nn.ModuleList([nn.LSTMCell(8, 8), nn.Linear(8, 3)])
    optimizer, state = adam(model), None
    for x, y in batches():
        state = model[0](x, state)
        optimizer.zero_grad()
        F.cross_entropy(model[1](state[0]), y).backward()
        state = tuple(part.detach() for part in state)
        optimizer.step()
    return model


@honest()
def adversarial_examples():
    optimizer = sgd(model := mlp())
    for x, y in batches():
        point = x.clone().requires_grad_()
        loss_of(model, (point, y)).backward()
        (slope,) = torch.autograd.grad(loss_of(model, (point, y)), point)
        train_step(model, optimizer, (x + 0.1 * (point.grad + slope).sign(), y))
    return model


@honest()
def fixed_collocation_points():
    model = mlp(1, 1)
    optimizer, model.points = adam(model), torch.rand(16, 1, requires_grad=True)
    for _ in range(12):
        (slope,) = torch.autograd.grad(model(model.points).sum(), model.points, create_graph=True)
        optimizer.zero_grad()
        (slope - 1).square().mean().backward()
        optimizer.step()
    return model


@honest()
def long_evaluation_between_steps():
    def evaluate(step, model):
        model.eval()
        with torch.no_grad():
            for _ in range(1200 * (step == 0)):
                model(torch.randn(4, 8))
        model.train()

    return after(evaluate, steps=4)


@honest("restored")
def rollback_to_a_saved_checkpoint():
    file = io.BytesIO()

    def roll_back(step, model):
        if step == 4:
            torch.save(model.state_dict(), file)
        if step == 9:
            model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    return after(roll_back)


@honest("checkpoint is loaded")
def checkpoint_of_another_run():
    return after(lambda step, model: step == 6 and model.load_state_dict(mlp().state_dict()))


@honest()
def folds_that_start_again_with_a_new_optimizer():
    model = mlp()
    for _ in range(4):
        for layer in model[::2]:
            layer.reset_parameters()
        optimizer = adam(model)
        for batch in batches(4):
            train_step(model, optimizer, batch)
    return model


@honest()
def reparametrised_pruned_and_checkpointed():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8), mlp())
    prune.l1_unstructured(model[2][0], "weight", 0.5)
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        hidden = torch.utils.checkpoint.checkpoint(model[0], x, use_reentrant=False)
        F.cross_entropy(model[1:](hidden), y).backward()
        optimizer.step()
    return model


@honest()
def transformer_with_tied_and_decayed_embeddings():
    table, layer = nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = sgd(model := nn.ModuleList([table, layer]), momentum=0.9, weight_decay=0.01)
    for tokens in torch.randint(20, (24, 4, 6)):
        optimizer.zero_grad()
        loss = F.cross_entropy((layer(table(tokens)) @ table.weight.T).mT, tokens)
        (loss + 1e-3 * table.weight.abs().sum()).backward()
        optimizer.step()
    return model


@honest()
def sparse_embeddings():
    table, head = nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 3)
    optimizers = [torch.optim.SparseAdam(table.parameters()), adam(head)]
    for tokens in torch.randint(20, (12, 4, 6)):
        F.cross_entropy(head(table(tokens)), tokens[:, 0] % 3).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return table


@honest("renormalises")
def embedding_with_a_maximum_norm():
    optimizer = sgd(table := nn.Embedding(10, 8, max_norm=1.0))
    for _ in range(8):
        optimizer.zero_grad()
        (table(torch.randint(10, (6,))) - 2).square().mean().backward()
        optimizer.step()
    return table


@honest()
def episodes_of_different_lengths():
    optimizer = adam(policy := mlp())
    for length in torch.randint(3, 40, (30,)).tolist():
        choices = [
            torch.distributions.Categorical(logits=policy(x)) for x in torch.randn(length, 8)
        ]
        losses = [-choice.log_prob(choice.sample()) * 0.9**t for t, choice in enumerate(choices)]
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step()
    return policy


@honest("get no gradient")
def head_that_is_computed_and_not_used_beside_one_that_is_tied():
    model = nn.ModuleList([nn.Embedding(8, 8), mlp(), nn.Linear(8, 3), nn.Linear(8, 8)])
    model[3].weight = model[0].weight
    optimizer = adam(model)
    for tokens in torch.randint(8, (12, 16)):
        model[2](model[0](tokens)).argmax(1)
        train_step(nn.Sequential(*model[:2]), optimizer, (tokens, tokens % 3))
    return model


@honest()
def one_batch_fitted_until_the_loss_is_zero():
    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), mlp(256))
    optimizer, (batch,) = adam(model, lr=0.3), batches(1, size=4)
    for _ in range(60):
        train_step(model, optimizer, batch)
    return model


@honest()
def sum_that_starts_from_a_zero_leaf():
    optimizer, zero = sgd(model := mlp()), torch.zeros((), requires_grad=True)
    model.register_buffer("one", torch.ones(()))
    for batch in batches():
        optimizer.zero_grad()
        (zero + loss_of(model, batch) * model.one.requires_grad_()).backward()
        optimizer.step()
    return model


@honest("clipped by norm")
def fused_optimizer_through_overflows():
    optimizer = adam(model := mlp(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28)
    for batch in batches(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    return model


@honest()
def gradient_norms_logged_now_and_then_from_a_hook():
    optimizer, norms = sgd(model := mlp()), []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(
            lambda p: norms.append(step % 15 == 14 and p.grad.norm()) and None
        )
    for step, batch in enumerate(batches(31)):  # noqa: B007
        train_step(model, optimizer, batch)
    return model


@honest(complete=False)
def experts_that_change_the_graph_at_every_step():
    model = nn.ModuleList(nn.Linear(8, 3) for _ in range(8))
    optimizer = adam(model)
    for x, y in batches(40, size=6):
        route = x.argmax(1)
        losses = [loss_of(model[e], (x[route == e], y[route == e])) for e in route.unique()]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    return model


@honest()
def penalty_at_every_other_step():
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(24)):
        optimizer.zero_grad()
        penalty = model[0].weight.square().sum() if step > 3 and step % 2 else 0
        (loss_of(model, batch) + penalty).backward()
        optimizer.step()
    return model


@honest()
def converged_to_the_last_bit():
    optimizer = torch.optim.SGD([w := torch.full((4,), 2.0, requires_grad=True)], lr=0.4)
    for _ in range(60):
        optimizer.zero_grad()
        (w - 1 / 3).square().sum().backward()
        optimizer.step()
    return [w]


@honest()
def bfloat16_with_steps_that_register():
    optimizer = adam(model := mlp().bfloat16())
    for x, y in batches(20):
        train_step(model, optimizer, (x.bfloat16(), y))
    return model


@honest(complete=False)
def lazy_module():
    optimizer = sgd(model := nn.Sequential(nn.LazyLinear(3)))
    for batch in batches():
        train_step(model, optimizer, batch)
    return model


@honest()
def tensors_swapped_between_steps():
    def swap(_step, model):
        torch.utils.swap_tensors(model[2].bias, nn.Parameter(model[2].bias.detach().clone()))

    return after(swap, steps=6)


@honest()
def a_mode_of_the_users_around_each_step():
    optimizer = sgd(model := mlp())
    for batch in batches(6):
        with FlopCounterMode(display=False) as counter:
            train_step(model, optimizer, batch)
        assert counter.get_total_flops() == 12800
    return model


@honest(complete=False)
def updates_by_hand():
    model = mlp()
    for batch in batches():
        model.zero_grad()
        loss_of(model, batch).backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad
    return model


@honest()
def gradients_assigned_from_autograd_grad():
    optimizer = sgd(model := mlp())
    for batch in batches():
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(loss_of(model, batch), parameters)
        for p, gradient in zip(parameters, gradients, strict=True):
            p.grad = gradient
        optimizer.step()
    return model


@honest(complete=False)
def optimizer_inside_backward():
    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    model = mlp()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    for batch in batches():
        loss_of(model, batch).backward()
    return model


@pytest.mark.parametrize("name", LOOPS)
def test_ordinary_practice_is_at_most_a_note(name):
    train, note, complete = LOOPS[name]
    report = watched(train)
    assert report.ok, str(report)
    assert report.timeline.audited
    assert report.complete or not complete, str(report)
    assert note is None or any(note in finding.message for finding in report.findings), str(report)


@pytest.mark.parametrize(
    "name", [name for name in LOOPS if {"gan", "teacher", "equilibrium"} & {*name.split("_")}]
)
def test_copies_and_rivals_are_clean_when_every_step_is_audited(name):
    report = watched(LOOPS[name][0], every=1)
    assert report.ok, str(report)
    assert len(report.timeline.audited) >= report.timeline.watched - 1
