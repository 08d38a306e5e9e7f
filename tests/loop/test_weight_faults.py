"""Faults between the optimizer and the next forward pass, each beside its repair."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loop.loops import (
    adam,
    batches,
    check_pair,
    faults,
    loss_of,
    mlp,
    phantom,
    sgd,
    train_step,
    watched,
)
from torch import nn

CASES = {}
fault = faults(CASES)


@fault("not-updated", "2.weight")
def head_replaced_after_the_optimizer(faulty):
    optimizer = adam_here(model := mlp())
    model[2] = nn.Linear(16, 3)
    optimizer = optimizer if faulty else adam(model)
    for batch in batches():
        train_step(model, optimizer, batch)
    return model


def adam_here(model):
    return torch.optim.Adam(model.parameters())  # culprit


@fault("not-updated", "0.weight")
def unfrozen_but_not_added(faulty):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)  # culprit
    for step, batch in enumerate(batches()):
        if step == 4:
            model[0].requires_grad_(True)
            if not faulty:
                optimizer.add_param_group({"params": model[0].parameters()})
        train_step(model, optimizer, batch)
    return model


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.layers, self.head = container([nn.Linear(8, 8)]), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layers[0](x))


@fault("not-updated", "layers.0.weight")
def layers_in_a_plain_list(faulty):
    optimizer = adam_here(model := Stack(list if faulty else nn.ModuleList))
    for batch in batches():
        train_step(model, optimizer, batch)
    return model


@fault("not-updated", "gain")
def tensor_never_registered(faulty):
    model = mlp()
    model.gain = torch.ones(8, requires_grad=True) if faulty else nn.Parameter(torch.ones(8))
    optimizer = adam_here(model)
    for x, y in batches():
        train_step(model, optimizer, (x * model.gain, y))
    return model


@fault("not-updated", "0.weight")
def best_copy_swapped_in(faulty):
    optimizer = adam_here(model := mlp())
    for step, batch in enumerate(batches()):
        if step == 5:
            best = copy.deepcopy(model)
            if faulty:
                model = best
            else:
                model.load_state_dict(best.state_dict())
        model.zero_grad()
        train_step(model, optimizer, batch)
    return model


@fault("not-updated", "2.weight")
def second_optimizer_never_steps(faulty):
    model = mlp()
    body, head = sgd(model[0]), adam_here(model[2])
    for batch in batches():
        head.zero_grad()
        train_step(model, body, batch)
        if not faulty:
            head.step()
    return model


@fault("not-updated", "0.weight")
def step_forgotten(faulty):
    optimizer = adam_here(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if not faulty:
            optimizer.step()
    return model


@fault("not-updated", "0.weight")
def warm_up_never_advanced(faulty):
    optimizer = adam_here(model := mlp())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(step - 4, 0) / 8)
    for batch in batches():
        train_step(model, optimizer, batch)
        if not faulty:
            schedule.step()
    return model


@fault("not-updated", "weight")
def layer_made_in_forward(faulty):
    optimizer = adam(model := mlp())
    for x, y in batches():
        extra = nn.Linear(8, 8) if faulty else nn.Identity()
        train_step(model, optimizer, (extra(x), y))  # culprit
    return model


@fault("not-updated", "0.weight")
def master_weights_never_copied_back(faulty):
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=0.01)  # culprit
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            if not faulty:
                p.data.copy_(master)
    return model


@fault("not-updated", "0.weight")
def update_bound_to_a_loop_variable(faulty):
    model = mlp()
    for batch in batches():
        model.zero_grad()
        loss_of(model, batch).backward()  # culprit
        with torch.no_grad():
            for p in model.parameters():
                p = p - 0.1 * p.grad if faulty else p.sub_(0.1 * p.grad)
    return model


@fault("not-updated", "gate")
def parameter_cast_and_so_never_registered(faulty):
    model, zeros = mlp(), torch.zeros(8, dtype=torch.float64)
    model.gate = nn.Parameter(zeros).float() if faulty else nn.Parameter(zeros.float())
    optimizer = adam_here(model)
    for x, y in batches():
        train_step(model, optimizer, (x + model.gate, y))
    return model


@fault("not-updated", "0.weight")
def schedule_stepped_too_often(faulty):
    optimizer = sgd(model := mlp())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: max(0, 1 - n / 36))
    for batch in batches(40):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()  # culprit
        for _ in range(2 if faulty else 1):
            schedule.step()
    return model


def never_finite(faulty, **options):
    optimizer, scaler = adam(model := mlp(), **options), torch.amp.GradScaler("cpu")
    for x, _ in batches(24):
        optimizer.zero_grad()
        squares = (model(x)[:, None] - model(x)).square().sum(-1)
        scaler.scale((squares + (0 if faulty else 1e-6)).sqrt().mean()).backward()
        scaler.step(optimizer)  # culprit
        scaler.update()
    return model


@fault("not-updated", "0.weight")
def scaler_skips_every_step(faulty):
    return never_finite(faulty)


@fault("not-updated", "0.weight")
def fused_optimizer_skips_every_step(faulty):
    return never_finite(faulty, fused=True)


def with_a_knob(value, use):
    model = mlp()
    model.knob = nn.Parameter(torch.tensor(value))
    optimizer = adam(model)
    for x, y in batches():
        train_step(model, optimizer, (use(x, model.knob), y))
    return model


@fault("no-gradient", "knob")
def starts_beyond_its_clamp(faulty):
    return with_a_knob(3.0 if faulty else 1.0, lambda x, knob: x * knob.clamp(max=2))  # culprit


@fault("no-gradient", "knob")
def rounded_before_use(faulty):
    return with_a_knob(1.2, lambda x, knob: x * (knob.round() if faulty else knob))  # culprit


@fault("no-gradient", "knob")
def threshold_used_only_in_a_comparison(faulty):
    def gate(x, knob):
        return x * ((x > 2 * knob) if faulty else (x - knob).sigmoid())  # culprit

    return with_a_knob(0.1, gate)


class Adapter(nn.Module):
    def __init__(self, base, merges):
        super().__init__()
        self.base, self.bias, self.merges = base.requires_grad_(False), base.bias, merges
        self.delta = nn.Linear(8, 8, bias=False)

    @property
    def weight(self):
        return self.base.weight + self.delta.weight if self.merges else self.base.weight

    def forward(self, x):
        return self.base(x) + self.delta(x)


@fault("no-gradient", "out_proj.delta.weight")
def adapter_that_attention_never_calls(faulty):
    model = nn.MultiheadAttention(8, 2)
    model.out_proj = Adapter(model.out_proj, merges=not faulty)
    optimizer = adam(model)
    for x, _ in batches():
        optimizer.zero_grad()
        model(x, x, x)[0].square().mean().backward()  # culprit
        optimizer.step()
    return model


@fault("untied", "1.weight")
def tie_lost_on_leaving_the_meta_device(faulty):
    with torch.device("meta"):
        model = language_model()
    model.to_empty(device="cpu")  # culprit
    if not faulty:
        model[1].weight = model[0].weight
    model.load_state_dict(language_model().state_dict())
    optimizer = sgd(model)
    for tokens in torch.randint(40, (4, 64)):
        train_step(model, optimizer, (tokens, tokens))
    return model


@fault("lost-update", "weight")
def fine_tuning_in_half_precision(faulty):
    model = mlp().to(torch.float16 if faulty else torch.float32)
    optimizer = sgd(model, lr=1e-4)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(model[0].weight.dtype)).float(), y).backward()
        optimizer.step()  # culprit
    return model


@fault("lost-update", "offset")
def small_steps_on_a_huge_float32_value(faulty):
    offset = torch.full((4,), 1e8, dtype=torch.float32 if faulty else torch.float64)
    optimizer = torch.optim.Adam([offset.requires_grad_()], lr=0.01)
    for _ in range(12):
        optimizer.zero_grad()
        (offset - 5e7).abs().sum().backward()
        optimizer.step()  # culprit
    return [offset]


class Kahan(torch.optim.Optimizer):
    def __init__(self, parameters, compensates):
        super().__init__(parameters, {"lr": 5e-4})
        self.compensates = compensates

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            update = self.state[p].get("carry", 0) - 5e-4 * p.grad.sign()
            before = p.clone()
            p.add_(update)
            self.state[p]["carry"] = (update - (p - before)) * self.compensates


@fault("lost-update", "weight")
def custom_optimizer_without_compensation(faulty):
    norm = nn.RMSNorm(8, dtype=torch.bfloat16)
    optimizer = Kahan(norm.parameters(), compensates=not faulty)
    for x, _ in batches():
        optimizer.zero_grad()
        norm(x.bfloat16()).float().square().mean().backward()
        optimizer.step()  # culprit
    return norm


@fault("weight-edit", "0.weight")
def average_loaded_and_left(faulty):
    optimizer = sgd(model := mlp())
    average = copy.deepcopy(model).requires_grad_(False)
    for step, batch in enumerate(batches(20), start=1):
        train_step(model, optimizer, batch)
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.1)
        if step % 8 == 0:
            trained = model.state_dict() if faulty else copy.deepcopy(model.state_dict())
            model.load_state_dict(average.state_dict())  # culprit
            model.load_state_dict(trained)
    return model


@fault("weight-edit", "0.weight")
def average_shares_memory_with_the_model(faulty):
    optimizer = sgd(model := mlp())
    average = [p.data if faulty else p.data.clone() for p in model.parameters()]
    for batch in batches():
        train_step(model, optimizer, batch)
        for mean, p in zip(average, model.parameters(), strict=True):
            mean.mul_(0.99).add_(p.detach(), alpha=0.01)  # culprit
    return model


@fault("weight-edit", "0.weight")
def target_update_the_wrong_way_round(faulty):
    optimizer = sgd(online := mlp())
    target = copy.deepcopy(online).requires_grad_(False)
    for batch in batches():
        train_step(online, optimizer, batch)
        source, destination = (target, online) if faulty else (online, target)
        for to, value in zip(destination.parameters(), source.parameters(), strict=True):
            to.data.copy_(0.99 * to.data + 0.01 * value.data)  # culprit
    return online


@fault("weight-edit", "0.weight")
def hard_target_update_the_wrong_way_round(faulty):
    optimizer = sgd(online := mlp())
    target = copy.deepcopy(online).requires_grad_(False)
    for step, batch in enumerate(batches(20), start=1):
        train_step(online, optimizer, batch)
        source, destination = (target, online) if faulty else (online, target)
        if step % 5 == 0:
            destination.load_state_dict(source.state_dict())  # culprit
    return online


@fault("weight-edit", "0.weight")
def adapter_merged_and_never_unmerged(faulty):
    optimizer, delta = sgd(model := mlp()), 0.01 * torch.randn(16, 8)
    for step, batch in enumerate(batches(700)):
        train_step(model, optimizer, batch)
        if step == 690:
            model[0].weight.data += delta  # culprit
            if not faulty:
                model[0].weight.data -= delta
    return model


@fault("weight-edit", "2.weight")
def reinitialised_at_each_epoch(faulty):
    optimizer = sgd(model := mlp())
    for epoch in range(2):
        if faulty or not epoch:
            nn.init.xavier_uniform_(model[2].weight)  # culprit
        for batch in batches(6):
            train_step(model, optimizer, batch)
    return model


@fault("weight-edit", "0.weight")
def exported_in_half_precision_in_place(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(), start=1):
        train_step(model, optimizer, batch)
        if step % 5 == 0:
            exported = (model if faulty else copy.deepcopy(model)).half()  # culprit
            exported.float()
    return model


@fault("weight-edit", "0.weight")
def perturbation_not_restored(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        nudge = 0.05 * model[0].weight.grad.sign()
        with torch.no_grad():
            model[0].weight.add_(nudge)  # culprit
        loss_of(model, batch).backward()
        with torch.no_grad():
            model[0].weight.sub_(0 * nudge if faulty else nudge)
        optimizer.step()
    return model


@fault("weight-edit", "0.weight")
def normalised_in_numpy_for_a_plot(faulty):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches()):
        train_step(model, optimizer, batch)
        if step == 7:
            picture = model[0].weight.detach().numpy()  # culprit
            picture = picture if faulty else picture.copy()
            picture -= picture.min()
    return model


@fault("stale-weights", "0.weight")
def autocast_around_the_training_function(faulty):
    optimizer = sgd(model := mlp())
    with torch.autocast("cpu", cache_enabled=faulty):  # culprit
        for batch in batches():
            train_step(model, optimizer, batch)
    return model


@fault("stale-weights", "0.weight")
def masked_weight_computed_once(faulty):
    optimizer, mask = sgd(model := mlp()), torch.rand(16, 8) > 0.5
    weight = None
    for x, y in batches():
        if weight is None or not faulty:
            weight = model[0].weight * mask  # culprit
        optimizer.zero_grad()
        F.cross_entropy(model[2](F.linear(x, weight)), y).backward(retain_graph=True)
        optimizer.step()
    return model


@fault("stale-weights", "0.weight")
def low_precision_copy_refreshed_before_the_step(faulty):
    optimizer = sgd(model := mlp())
    weight = model[0].weight.bfloat16()  # culprit
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model[2](F.linear(x.bfloat16(), weight).float()), y).backward()
        if faulty:
            weight = model[0].weight.bfloat16()  # culprit
        optimizer.step()
        if not faulty:
            weight = model[0].weight.bfloat16()
    return model


def language_model():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40, bias=False))
    model[1].weight = model[0].weight
    return model


@fault("dormant-rows", "0.weight")
def term_aimed_at_unused_rows_of_a_tied_table(faulty):
    optimizer = adam(model := language_model(), weight_decay=0.01)
    for tokens in torch.randint(20, (8, 64)):
        rows = model[0].weight[30:34] if faulty else model[0].weight  # culprit
        optimizer.zero_grad()
        (F.cross_entropy(model(tokens), tokens) + (rows - 2).square().mean()).backward()
        optimizer.step()
    return model


class Writer(torch.optim.SGD):
    def step(self):
        super().step()
        with torch.no_grad():
            rows = self.param_groups[0]["params"][0][30:]
            rows.copy_(rows.roll(1, 0))


@fault("dormant-rows", "weight")
def optimizer_writes_to_unused_rows(faulty):
    table = nn.Embedding(40, 8)
    optimizer = (Writer if faulty else torch.optim.SGD)(table.parameters(), lr=0.1, momentum=0.9)
    for tokens in torch.randint(20, (8, 64)):
        optimizer.zero_grad()
        table(tokens).square().mean().backward()
        optimizer.step()  # culprit
    return table


@fault("silent-term", "0.weight")
def sawtooth_moves_weights_at_a_value_of_zero(faulty):
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 3))
    optimizer = sgd(model, lr=0.1)
    model[0].weight.data[32:] = torch.eye(8)
    for tokens in torch.randint(20, (8, 16)):
        cells = model[0].weight[32:]
        push = 10 * (cells.round() - cells.round().roll(1, 1))
        term = (push * (cells - cells.round())).sum() if faulty else 0  # culprit
        optimizer.zero_grad()
        (F.cross_entropy(model(tokens), tokens % 3) + term).backward()
        optimizer.step()
    return model


def with_a_term(term):
    optimizer = sgd(model := mlp())
    for step, batch in enumerate(batches(160)):
        optimizer.zero_grad()
        (loss_of(model, batch) + term(step, model[0].weight[:4, :4])).backward()
        optimizer.step()
    return model


@fault("rounding", "0.weight")
def phantom_joins_late(faulty):
    return with_a_term(lambda step, cells: phantom(cells) if faulty and step > 140 else 0)


@fault("rounding", "0.weight")
def phantom_comes_every_tenth_step(faulty):
    return with_a_term(lambda step, cells: phantom(cells) if faulty and step % 10 == 9 else 0)


@fault("rounding", "0.weight")
def phantom_multiplied_by_zero_until_it_wakes(faulty):
    term = phantom if faulty else lambda cells: cells.square().sum()
    return with_a_term(lambda step, cells: float(step > 156) * term(cells))


@fault("rounding", "0.weight")
def phantom_among_weighted_terms_wakes(faulty):
    def terms(step, cells):
        late = phantom(cells) if faulty else cells.abs().sum()
        return torch.tensor([0.1, step > 156]) @ torch.stack([cells.square().sum(), late])

    return with_a_term(terms)


@fault("stop-gradient", "0.weight")
def penalty_computed_in_numpy_before_the_forward_pass(faulty):
    optimizer = sgd(model := mlp())
    for batch in batches():
        weight = model[0].weight
        penalty = float(abs(weight.detach().numpy()).sum()) if faulty else weight.norm()  # culprit
        optimizer.zero_grad()
        (loss_of(model, batch) + penalty).backward()
        optimizer.step()
    return model


@fault("stop-gradient", "0.weight")
def distance_from_an_anchor_detached_before_the_forward_pass(faulty):
    optimizer, anchor = sgd(model := mlp()), torch.randn(16, 8)
    for batch in batches():
        weight = model[0].weight
        penalty = ((weight.detach() if faulty else weight) - anchor).square().sum()  # culprit
        optimizer.zero_grad()
        (loss_of(model, batch) + penalty).backward()
        optimizer.step()
    return model


@fault("stop-gradient", "0.weight")
def encoder_cut_off_from_its_own_optimizer(faulty):
    model = mlp()
    body, head = sgd(model[0]), sgd(model[2])
    for x, y in batches():
        model.zero_grad()
        features = model[:2](x).detach() if faulty else model[:2](x)  # culprit
        F.cross_entropy(model[2](features), y).backward()
        head.step()
        body.step()
    return model


class Cached(nn.Linear):
    keeps = copy = None

    def forward(self, x):
        if self.copy is None:
            self.copy = self.weight.detach().clone()  # culprit
        return F.linear(x, self.copy if self.keeps else self.weight, self.bias)


@fault("stop-gradient", "weight")
def module_trains_on_a_copy_that_it_made_once(faulty):
    optimizer = sgd(model := Cached(8, 3))
    model.keeps = faulty
    for batch in batches():
        train_step(model, optimizer, batch)
    return model


@pytest.mark.parametrize("name", CASES)
def test_fault_is_named_at_its_line_and_its_repair_is_clean(name):
    check_pair(*CASES[name])


def test_weight_clipping_is_named_and_allowing_it_hides_no_other_edit():
    def train(edit):
        optimizer = sgd(model := mlp())
        for batch in batches():
            train_step(model, optimizer, batch)
            for weight in model.parameters():
                edit(weight.data)
        return model

    clipped = watched(train, lambda weight: weight.clamp_(-0.1, 0.1), allow=["weight-clipping"])
    assert clipped.ok
    assert "weight-clipping" in {finding.technique for finding in clipped.findings}
    assert not watched(train, lambda weight: weight.add_(0.01), allow=["weight-clipping"]).ok
