"""Each weight's change comes from its own gradient, by its optimizer's rule, once."""

import copy
import inspect
import itertools
import warnings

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
    sgd,
    source,
    train_step,
    vanish,
    watched,
)
from torch import nn

FAULTS = {}
fault = faults(FAULTS)


def fit(model, optimizer, steps=12, between=lambda step: None):
    for step, batch in enumerate(batches(steps)):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()  # culprit
        between(step)
    return model


def assert_proved(report, *links):
    assert report.ok, str(report)
    assert report.complete, str(report)
    assert [report.coverage[link] for link in links] == [1] * len(links), report.unproved


# torch's optimizers

OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True, "betas": (torch.tensor(0.8), torch.tensor(0.99))},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "NAdam": {"decoupled_weight_decay": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
}
KINDS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
VARIANTS = [
    (name, variant)
    for name in KINDS.split()
    for variant in ("maximize", "foreach", "fused", "lr")
    if variant in inspect.signature(getattr(torch.optim, name)).parameters
]


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_every_optimizer_of_torchs_is_proved(name, variant):
    def train():
        kind = getattr(torch.optim, name)
        model = nn.Sequential(nn.Linear(8, 300, bias=False), nn.Linear(300, 3, bias=False))
        options = {"lr": torch.tensor(0.01)} if variant == "lr" else {"lr": 0.01, variant: True}
        options |= {} if name == "Rprop" else {"weight_decay": 0.1}
        options |= OPTIONS.get(name, {}) if variant != "foreach" else {}
        return fit(model, kind(model.parameters(), **options), steps=4)

    assert_proved(watched(train), "update")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("variant", ["foreach", "fused"])
def test_rounding_in_other_dtypes_is_no_finding(dtype, variant):
    def train():
        weight = nn.Parameter(0.1 * torch.randn(50, 60, dtype=dtype))
        options = {variant: not (dtype.is_complex and variant == "fused")}
        optimizer = torch.optim.AdamW([weight], 0.01, **options)
        for target in torch.randn(4, 50, 60, dtype=dtype):
            optimizer.zero_grad()
            (weight - target).abs().square().mean().backward()
            optimizer.step()
        return [weight]

    assert_proved(watched(train), "update")


@fault("wrong-update", "0.weight")
def fused_kernel_on_a_strided_weight(faulty):
    model, shard = mlp(), torch.randn(16, 16)[:, :8]
    model[0].weight = nn.Parameter(shard if faulty else shard.contiguous())
    return fit(model, adam(model, fused=True), steps=3)


@fault("wrong-update", "0.weight")
def listed_twice(faulty):
    model = mlp()
    with warnings.catch_warnings(action="ignore"):
        optimizer = torch.optim.Adam([*model.parameters(), *[model[0].weight] * faulty])
    return fit(model, optimizer, steps=3)


@fault("wrong-update", "weight")
def tied_through_data(faulty):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    if faulty:
        model[2].weight.data = model[0].weight.data
    else:
        model[2].weight = model[0].weight
    return fit(model, adam(model), steps=3)


# State


@fault("optimizer-state", "2.weight")
def moment_cleared_after_each_step(faulty):
    def clear(_step):
        if faulty:
            optimizer.state[model[2].weight]["exp_avg"].zero_()  # culprit

    return fit(model := mlp(), optimizer := adam(model), between=clear)


@fault("optimizer-state", "2.weight")
def moment_scaled_late_and_seldom(faulty):
    def scale(step):
        if faulty and step % 10 == 9:
            optimizer.state[model[2].weight]["exp_avg_sq"].mul_(100)  # culprit

    return fit(model := mlp(), optimizer := adam(model), 34, scale)


@fault("optimizer-state", "0.weight")
def optimizer_made_at_every_step(faulty):
    model, optimizer = mlp(), None
    for batch in batches(8):
        if faulty or optimizer is None:
            optimizer = torch.optim.Adam(model.parameters())  # culprit
        train_step(model, optimizer, batch)
    return model


@fault("optimizer-state", "0.weight")
def same_state_loaded_after_every_step(faulty):
    saved = []

    def reload(_step):
        saved.append(copy.deepcopy(optimizer.state_dict()))
        optimizer.load_state_dict(copy.deepcopy(saved[0 if faulty else -1]))

    return fit(model := mlp(), optimizer := adam(model), between=reload)


class TwoTowers(nn.ModuleDict):
    def __init__(self, names):
        super().__init__({name: nn.Linear(4, 3) for name in names})

    def forward(self, x):
        return self.text(x[:, :4]) + 0.02 * self.audio(x[:, 4:])


def checkpoint(parameters=nn.Module.parameters):
    model = TwoTowers(["text", "audio"])
    fit(model, optimizer := torch.optim.Adam(parameters(model)))
    return model.state_dict(), optimizer.state_dict()


def resume(saved, faulty, parameters=nn.Module.parameters):
    model = TwoTowers(["audio", "text"] if faulty else ["text", "audio"])
    optimizer = torch.optim.Adam(parameters(model))
    optimizer.load_state_dict(copy.deepcopy(saved[1]))  # culprit
    model.load_state_dict(saved[0])
    return fit(model, optimizer, steps=4)


@fault("optimizer-state", "text.weight")
def state_swapped_within_the_run(faulty):
    return resume(checkpoint(), faulty)


@pytest.mark.parametrize("parameters", [nn.Module.parameters, nn.Module.named_parameters])
def test_state_swapped_in_a_checkpoint_of_an_earlier_run(parameters):
    torch.manual_seed(0)
    saved = checkpoint(parameters)
    check_pair(lambda faulty: resume(saved, faulty, parameters), "optimizer-state", "text.weight")


@fault("optimizer-state", "text.weight")
def moments_loaded_without_their_count(faulty):
    saved = checkpoint()
    for state in saved[1]["state"].values():
        state["step"] *= not faulty
    return resume(saved, False)


def test_the_count_of_a_frozen_weight_may_stand_still():
    def train():
        def freeze(step):
            model[0].requires_grad_(step < 2)

        return fit(model := mlp(), adam(model), between=freeze)

    assert watched(train, every=1).findings == ()


def test_a_wrapper_may_keep_its_own_tensors_in_the_state():
    def train():
        def average(_step):
            for p, state in optimizer.state.items():
                state.setdefault("average", p.detach().clone()).lerp_(p.detach(), 0.1)

        return fit(model := mlp(), optimizer := adam(model), between=average)

    assert_proved(watched(train), "update")


def test_state_that_is_offloaded_or_emptied_once_is_no_finding():
    def between(step):
        for state in optimizer[0].state.values():
            state.update({key: value.clone() for key, value in state.items()})
        if step == 5:
            optimizer[0].state.clear()

    def train():
        optimizer[:] = [adam(model := mlp())]
        return fit(model, optimizer[0], between=between)

    optimizer = []
    assert_proved(watched(train), "update")


# Other optimizers


class Own(torch.optim.Optimizer):
    def __init__(self, model, direction):
        super().__init__(model.parameters(), {"lr": 0.02})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if (direction := self.direction(p, self.state[p])) is not None:
                p.sub_(direction, alpha=0.02)  # culprit


def with_direction(wrong, shape=(16, 8)):
    def train(faulty):
        def direction(p, state):
            return wrong(p, state) if faulty and p.shape == shape else p.grad

        return fit(model := mlp(), Own(model, direction))

    return train


def orthogonal(matrix):
    left, _, right = torch.linalg.svd(torch.atleast_2d(matrix), full_matrices=False)
    return left @ right


WRONG = {
    "noise": lambda p, _: torch.randn_like(p.grad) * p.grad.std(),
    "own_rule": lambda p, _: (p.roll(1) - p).sign(),
    "decay_alone": lambda p, _: p.clone(),
    "ascent": lambda p, _: -p.grad,
    "transposed": lambda p, _: p.grad.T.reshape(p.shape),
    "orthogonalised_and_not_transposed_back": lambda p, _: orthogonal(p.grad.T).reshape(p.shape),
    "multiplied_by_zero": lambda p, _: 0 * p.grad + p.roll(1).sign(),
    "passed_over": lambda *_: None,
}
FAULTS |= {name: (with_direction(f), "wrong-update", "0.weight") for name, f in WRONG.items()}
FAULTS["small_ascent"] = with_direction(WRONG["ascent"], (3,)), "wrong-update", "2.bias"


@fault("optimizer-state", "0.weight")
def momentum_that_is_the_gradient_itself(faulty):
    def direction(p, state):
        first = p.grad if faulty else p.grad.clone()
        return state.setdefault("momentum", first).lerp_(p.grad, 0.1)

    optimizer = Own(model := mlp(), direction)
    for batch in batches():
        optimizer.zero_grad(set_to_none=False)  # culprit
        loss_of(model, batch).backward()  # culprit
        optimizer.step()  # culprit
    return model


@fault("optimizer-state", "0.weight")
def momentum_that_is_never_stored(faulty):
    def direction(p, state):
        momentum = state.setdefault("momentum", torch.zeros_like(p))
        return (momentum.lerp if faulty else momentum.lerp_)(p.grad, 0.1)

    return fit(model := mlp(), Own(model, direction))


@fault("wrong-update", "0.weight")
def step_that_fills_its_state_and_moves_nothing(faulty):
    def direction(p, state):
        momentum = state.setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.1)
        return None if faulty else momentum

    return fit(model := mlp(), Own(model, direction))


@fault("wrong-update", "2.weight")
def flat_gradient_read_from_the_wrong_offset(faulty):
    def direction(p, _):
        weights = list(model.parameters())
        flat = nn.utils.parameters_to_vector(w.grad for w in weights)
        before = itertools.takewhile(lambda w: w is not p, weights)
        return flat[0 if faulty else sum(w.numel() for w in before) :][: p.numel()].view_as(p)

    return fit(model := mlp(), Own(model, direction), steps=20)


@fault("wrong-update", "0.weight")
def listed_twice_in_an_optimizer_of_ones_own(faulty):
    optimizer = Own(model := mlp(), lambda p, _: p.grad)
    optimizer.param_groups[0]["params"] += [model[0].weight] * faulty
    return fit(model, optimizer, steps=3)


@fault("master-weights", "0.weight")
def checkpoint_loaded_after_the_optimizer_took_its_masters(faulty):
    def direction(p, state):
        p.copy_(state["master"].sub_(p.grad, alpha=0.1))

    model, pretrained = mlp().bfloat16(), mlp()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    optimizer = Own(model, direction)
    for p, loaded in zip(model.parameters(), pretrained.parameters(), strict=True):
        optimizer.state[p]["master"] = (p if faulty else loaded).detach().float()
    model.load_state_dict(pretrained.state_dict())
    return fit(model, optimizer, steps=3)


def lion(p, state):
    momentum = state.setdefault("momentum", torch.zeros_like(p))
    direction = momentum.lerp(p.grad, 0.1).sign()
    momentum.lerp_(p.grad, 0.01)
    return direction + 0.1 * p


def every_third_step(p, state):
    state["step"] = state.get("step", 0) + 1
    state["sum"] = state.get("sum", 0) + p.grad
    return None if state["step"] % 3 else state.pop("sum")


def orthogonalised(p, _):
    return orthogonal(p.grad).view_as(p)


def anchored(p, state):
    """Its anchor is zeros for a weight that starts there, and its spare is never read."""
    state.setdefault("spare", torch.zeros_like(p))
    return p.grad + 0.1 * (p - state.setdefault("anchor", p.clone()))


@pytest.mark.parametrize(
    "direction",
    [
        anchored,
        lion,
        every_third_step,
        orthogonalised,
        lambda p, _: torch.tensor(p.grad.numpy() * 2),
    ],
)
def test_an_optimizer_of_ones_own_is_proved(direction):
    report = watched(lambda: fit(model := mlp(), Own(model, direction), steps=16))
    assert_proved(report, "update")
    assert not report.findings


def test_noise_beside_the_gradient_is_said():
    def langevin(p, _):
        return p.grad + 1e-3 * torch.randn_like(p)  # culprit

    report = watched(lambda: fit(model := mlp(), Own(model, langevin)))
    assert_proved(report, "update")
    assert [("random" in f.message, "# culprit" in source(f)) for f in report.findings] == [
        (True, True)
    ]


def test_a_patch_of_torchs_own_step_is_not_taken_for_its_formula(monkeypatch):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.add_(0.01 * torch.randn_like(p))

    monkeypatch.setattr(torch.optim.SGD, "step", step)
    report = watched(lambda: fit(model := mlp(), sgd(model)))
    assert [(f.rule, f.severity) for f in alarms(report)] == [("wrong-update", "error")]


def test_opacus_is_named_and_hides_no_phantom():
    opacus = pytest.importorskip("opacus")

    def train(is_planted):
        private = opacus.GradSampleModule(model := mlp())
        optimizer = opacus.optimizers.DPOptimizer(
            sgd(model), noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=16
        )
        for x, y in batches(4):
            optimizer.zero_grad()
            logits = private(x)
            (F.cross_entropy(logits, y) + (vanish(logits.mean()) if is_planted else 0)).backward()
            optimizer.step()
        return model

    with warnings.catch_warnings(action="ignore"):
        report = watched(train, False)
        planted = watched(train, True, allow=["per-sample-clipping"])
    assert {finding.technique for finding in alarms(report)} == {"per-sample-clipping"}
    assert report.complete
    assert [finding.rule for finding in alarms(planted)] == ["rounding"]


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_a_sparse_step_is_proved(name):
    def train():
        table = nn.Embedding(500, 8, sparse=True)
        optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1)
        for tokens in torch.randint(500, (4, 32)):
            optimizer.zero_grad()
            table(tokens).square().mean().backward()
            optimizer.step()
        return table

    with warnings.catch_warnings(action="ignore"):
        assert_proved(watched(train), "update")


def test_lbfgs_is_proved():
    def train():
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        model, (batch,) = mlp(), batches(1)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        for _ in range(4):
            optimizer.step(closure)
        return model

    assert_proved(watched(train), "update")


# No optimizer


def by_hand(update, *, clears=True, accumulates=1):
    model = mlp()
    for step, batch in enumerate(batches(14), start=1):
        loss_of(model, batch).backward()  # culprit
        if step % accumulates == 0:
            with torch.no_grad():
                update(list(model.parameters()))
            if clears:
                model.zero_grad()
    return model


def plain(weights):
    for p in weights:
        p -= 0.1 * p.grad


def rebinding(weights):
    for p in weights:
        p.data = p.data - 0.1 * p.grad


@pytest.mark.parametrize("accumulates", [1, 3])
@pytest.mark.parametrize(
    "update", [plain, rebinding, lambda ws: torch._foreach_sub_(ws, [w.grad for w in ws])]
)
def test_a_hand_written_update_is_proved(update, accumulates):
    report = watched(lambda: by_hand(update, accumulates=accumulates))
    assert_proved(report, "gradient", "optimizer", "update", "weights")


def test_an_optimizer_that_is_left_over_does_not_hide_a_hand_written_update():
    left_over = sgd(mlp())
    assert_proved(report := watched(by_hand, plain), "gradient", "update")
    assert report.timeline.watched > 10
    assert not left_over.state


@fault("stale-gradient", "0.weight")
def hand_written_loop_that_never_clears(faulty):
    return by_hand(plain, clears=not faulty)


@fault("wrong-update", "0.weight")
def hand_written_update_with_the_wrong_sign(faulty):
    def update(weights):
        for p in weights:
            p.add_(p.grad, alpha=0.1 if faulty else -0.1)  # culprit

    return by_hand(update)


def lazily_made_optimizers(model, optimizers):
    for p in model.parameters():
        (optimizers.get(p) or optimizers.setdefault(p, torch.optim.Adam([p]))).step()
        p.grad = None


def test_optimizers_that_are_made_lazily_are_proved():
    def train():
        model, optimizers = mlp(), {}
        for batch in batches():
            loss_of(model, batch).backward()
            lazily_made_optimizers(model, optimizers)
        return model

    assert_proved(report := watched(train), "gradient", "optimizer", "update", "weights")
    assert report.timeline.watched == 12


def test_optimizers_that_step_inside_backward_are_proved():
    def train():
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

    assert_proved(watched(train), "gradient", "update")


# Master weights


def with_masters(*, is_flat, load_at=None, reverses=False, clears=True):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).bfloat16()
    weights, other = list(model.parameters()), copy.deepcopy(model)
    masters = [p.detach().float() for p in weights]
    if is_flat:
        masters = [nn.utils.parameters_to_vector(masters)]
    optimizer = torch.optim.Adam(masters, lr=0.01)
    for step, (x, y) in enumerate(batches(14)):
        if step == load_at:
            model.load_state_dict({k: v.roll(1) for k, v in other.state_dict().items()})
        if clears:
            model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()  # culprit
        gradients = [p.grad.float() for p in (weights[2:] + weights[:2] if reverses else weights)]
        flat = [nn.utils.parameters_to_vector(gradients)]
        for master, gradient in zip(masters, flat if is_flat else gradients, strict=True):
            master.grad = gradient
        nn.utils.clip_grad_norm_(masters, 0.1)
        optimizer.step()  # culprit
        pieces = masters[0].split([p.numel() for p in weights]) if is_flat else masters
        for p, piece in zip(weights, pieces, strict=True):
            p.data.copy_(piece.view_as(p))
    return model


@pytest.mark.parametrize("is_flat", [False, True])
def test_masters_are_paired_with_the_models_weights(is_flat):
    report = watched(lambda: with_masters(is_flat=is_flat))
    assert_proved(report, "gradient", "optimizer", "update", "weights")


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("master-weights", {"load_at": 0}),
        ("master-weights", {"load_at": 10}),
        ("master-weights", {"reverses": True}),
        ("stale-gradient", {"clears": False}),
    ],
)
def test_masters_that_part_from_the_model_are_found(is_flat, rule, options):
    (found,) = alarms(watched(lambda: with_masters(is_flat=is_flat, **options)))
    assert (found.rule, "# culprit" in source(found)) == (rule, True)
    assert "0.weight" in found.params


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_and_its_repair_is_clean(name):
    check_pair(*FAULTS[name])
