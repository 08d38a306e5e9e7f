import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import LambdaLR

from phantomgrad import InputError, lab
from phantomgrad.lab._life.rule import LifeRule
from phantomgrad.lab._training import Classifier, spirals

LIFE = LifeRule()
OPTIMIZERS = {
    "sgd": lambda p: SGD(p, lr=0.1, weight_decay=1e-3),
    "momentum": lambda p: SGD(p, lr=0.03, momentum=0.9, dampening=0.1),
    "nesterov": lambda p: SGD(p, lr=0.03, momentum=0.9, nesterov=True, weight_decay=1e-3),
    "adam": lambda p: Adam(p, lr=3e-3, weight_decay=1e-5, amsgrad=True),
    "adamw": lambda p: AdamW(p, lr=1e-3, weight_decay=0.1),
    "rmsprop": lambda p: RMSprop(p, lr=1e-3),
    "rmsprop-momentum": lambda p: RMSprop(p, lr=1e-4, momentum=0.9, centered=True),
}


def glider():
    board = torch.zeros(8, 8, dtype=torch.int64)
    board[[0, 1, 2, 2, 2], [1, 2, 0, 1, 2]] = 1
    return board


def scramble(x):
    return (x * 1103 + 12345) % 65537 - 30000


class Loop:
    """An ordinary training loop that checks the machine after every step."""

    def __init__(self, optimizer, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        self.model = Classifier(48).to(device, dtype)
        self.optimizer = OPTIMIZERS.get(optimizer, optimizer)(self.model.parameters())
        self.data = torch.Generator().manual_seed(0)
        self.transitions, self.losses = 0, []

    def attach(self, rule=LIFE, state=None, **options):
        self.rule, self.expected = rule, glider() if state is None else state
        weight = self.model.hidden.weight
        self.machine = lab.Machine(weight, rule, self.expected, self.optimizer, **options)
        return self

    def task(self):
        points, arms = spirals(32, self.data)
        logits = self.model(points.to(self.model.head.weight))
        return F.cross_entropy(logits, arms.to(logits.device))

    def run(self, steps, *, batches=1, divisor=1, autocast=False, before=None, schedule=None):
        for _ in range(steps):
            phase = self.machine.phase
            for batch in range(batches):
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    task, aux = self.task(), self.machine.loss()
                assert aux.item() == 0
                if batch == 0:
                    self.optimizer.zero_grad()
                ((task + aux) / divisor).backward()
            if before:
                before(self.model.parameters())
            self.optimizer.step()
            if schedule:
                schedule.step()
            self.losses.append(task.item())
            if self.machine.phase != phase:
                self.expected, self.transitions = self.rule(self.expected), self.transitions + 1
            assert torch.equal(self.machine.state, self.expected)
        return self


def alone(weight, machine, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        machine.loss().backward()
        optimizer.step()
    return weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_plain_sgd_makes_one_transition_a_step(dtype):
    assert Loop("sgd", dtype).attach().run(20).transitions == 20


@pytest.mark.parametrize(("batches", "divisor"), [(3, 3), (3, 1)])
def test_accumulation_under_sgd_makes_one_transition_a_step_averaged_or_not(batches, divisor):
    assert Loop("sgd").attach().run(10, batches=batches, divisor=divisor).transitions == 10


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_life_runs_with_schedule_clipping_accumulation_and_autocast_while_the_task_trains(name):
    loop = Loop(name)
    schedule = LambdaLR(loop.optimizer, lambda i: min(i / 10, 0.5 + 0.5 * math.cos(i / 60)))
    loop.attach().run(
        120,
        batches=2,
        divisor=2,
        autocast=True,
        before=lambda parameters: nn.utils.clip_grad_norm_(parameters, 2.0),
        schedule=schedule,
    )
    assert loop.transitions >= 3
    assert sum(loop.losses[-20:]) < 0.9 * sum(loop.losses[:20])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_machine_can_join_an_optimizer_that_has_already_stepped(name):
    loop = Loop(name)
    for _ in range(100):
        loop.optimizer.zero_grad()
        loop.task().backward()
        loop.optimizer.step()
    loop.attach().run(70, before=lambda parameters: nn.utils.clip_grad_value_(parameters, 1.0))
    assert loop.transitions >= 3


@pytest.mark.parametrize("lr", [2e-5, 1e-3])
def test_adamw_runs_200_generations_at_under_10_steps_each(lr):
    assert Loop(lambda p: AdamW(p, lr=lr)).attach().run(1900).transitions >= 200


@pytest.mark.parametrize("name", ["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_and_negative_states_jump_as_fast_as_bits(name, dtype):
    loop = Loop(name, dtype).attach(scramble, torch.tensor([[5, -3, 20000]]))
    assert loop.run(60).transitions >= 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_machine_runs_on_a_gpu(name):
    assert Loop(name, device="cuda").attach(LIFE, glider().cuda()).run(40).transitions >= 3


@pytest.mark.parametrize(
    ("state", "rule"),
    [
        (torch.tensor(7), torch.neg),
        (torch.tensor([-(2**63), 2**63 - 1]), lambda x: x.flip(0)),
        (torch.tensor([[[True, False]]]), torch.logical_not),
        (torch.tensor([200, 255], dtype=torch.uint8), lambda x: x.add_(40)),
        (torch.arange(-8.0, 12).view(4, 5).T, lambda x: x.roll(1)),
    ],
)
def test_the_state_keeps_its_shape_and_dtype(state, rule):
    weight = nn.Parameter(torch.randn(6, 5, 5, 5))
    optimizer = SGD([weight], lr=0.05)
    machine = lab.Machine(weight, rule, state, optimizer)
    expected = state.clone()
    for _ in range(5):
        assert machine.state.dtype == state.dtype
        assert torch.equal(machine.state, expected)
        alone(weight, machine, optimizer)
        expected = rule(expected)


@pytest.mark.parametrize("make", [SGD, Adam])
def test_a_maximizing_optimizer_runs_the_rule_too(make):
    weight = nn.Parameter(torch.zeros(100))
    optimizer = make([weight], lr=0.01, maximize=True)
    machine = lab.Machine(weight, lambda x: (x + 1).clamp(max=3), torch.tensor(0), optimizer)
    alone(weight, machine, optimizer, 40)
    assert machine.state == 3


def test_room_for_two_copies_is_enough_under_adam():
    loop = Loop("adamw").attach(indices=range(2 * 64 + 3))
    assert loop.run(100).transitions >= 5


def test_a_slice_of_the_boards_size_holds_the_cells_themselves():
    weight = nn.Parameter(torch.randn(20, 30))
    optimizer, before = SGD([weight], lr=0.25), weight.detach().clone()
    machine = lab.Machine(weight[2:10, 5:21:2], LIFE, glider(), optimizer)
    alone(weight, machine, optimizer, 4)
    before[2:10, 5:21:2] = glider().roll((1, 1), (0, 1))
    assert torch.equal(weight, before)


def test_a_parameter_of_one_element_can_count():
    weight = nn.Parameter(torch.tensor(0.3))
    optimizer = SGD([weight], lr=0.5)
    machine = lab.Machine(weight, lambda x: x + 1, torch.tensor(0), optimizer)
    assert alone(weight, machine, optimizer, 9) == 9


def test_only_the_chosen_elements_change_whatever_the_memory_format():
    weight = nn.Parameter(torch.randn(4, 6, 3, 3).to(memory_format=torch.channels_last))
    optimizer, before = Adam([weight]), weight.detach().clone()
    indices = torch.arange(50, 0, -3)
    state = torch.tensor([True, False])
    machine = lab.Machine(weight[2], torch.logical_not, state, optimizer, indices=indices)
    alone(weight, machine, optimizer, 5)
    changed = (weight != before).flatten().nonzero().flatten()
    assert machine.indices.tolist() == (2 * 54 + indices[:10]).tolist()
    assert set(changed.tolist()) == set(machine.indices.tolist())


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_only_the_optimizers_step_changes_anything(name):
    loop = Loop(name).attach().run(5)
    before = copy.deepcopy((loop.model.state_dict(), loop.optimizer.state_dict()["state"]))
    loop.machine.loss().backward()
    loop.machine.state.zero_()
    after = (loop.model.state_dict(), loop.optimizer.state_dict()["state"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(loop.machine.state, loop.expected)


RESUME = """
import sys, torch
from phantomgrad import lab

saved = torch.load(sys.argv[1])
for load_first in (False, True):
    layer = torch.nn.Linear(32, 32)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.5)

    def load():
        layer.load_state_dict(saved["model"])
        optimizer.load_state_dict(torch.load(sys.argv[1])["optimizer"])

    if load_first:
        load()
    machine = lab.Machine(layer.weight, lambda x: x + 3, [-4], optimizer, resume=load_first)
    if not load_first:
        load()
    for _ in range(30):
        optimizer.zero_grad()
        machine.loss().backward()
        optimizer.step()
    print(machine.state.item(), torch.equal(layer.weight, saved["final"]))
"""


def test_a_new_process_goes_on_from_the_middle_of_a_transition(tmp_path):
    layer = nn.Linear(32, 32)
    optimizer = AdamW(layer.parameters(), lr=1e-3)
    machine = lab.Machine(layer.weight, lambda x: x + 3, torch.tensor([-4]), optimizer)
    alone(layer.weight, machine, optimizer, 19)
    saved = copy.deepcopy({"model": layer.state_dict(), "optimizer": optimizer.state_dict()})
    midway = machine.state.item()
    saved["final"] = alone(layer.weight, machine, optimizer, 30).detach()
    torch.save(saved, tmp_path / "saved.pt")
    command = [sys.executable, "-c", RESUME, tmp_path / "saved.pt"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert -4 < midway < machine.state.item()
    assert output.splitlines() == [f"{machine.state.item()} True"] * 2


def test_loading_an_earlier_checkpoint_rewinds_the_machine():
    loop = Loop("sgd").attach().run(2)
    weights, state = copy.deepcopy(loop.model.state_dict()), loop.expected
    loop.run(5).model.load_state_dict(weights)
    loop.expected = state
    assert loop.run(3).transitions == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"optimizer": Adagrad}, "cannot run under Adagrad"),
        ({"optimizer": lambda p: SGD(p, momentum=1)}, "momentum=1"),
        ({"optimizer": lambda p: AdamW(p, lr=0.5, weight_decay=1)}, "decay is too strong"),
        ({"optimizer": lambda p: Adam(p, lr=0)}, "learning rate is 0"),
        ({"optimizer": lambda p: Adam([nn.Parameter(torch.ones(1))])}, "does not move"),
        ({"weight": lambda w: w[[1, 2, 3, 4, 5, 6]]}, "makes a copy"),
        ({"weight": lambda w: w.requires_grad_(False)}, "frozen"),
        ({"weight": lambda w: w[:8, :8]}, "needs 131 weights"),
        ({"indices": [1, 1]}, "different whole numbers"),
        ({"level": 1e-4}, "level=0.0027 or more"),
        ({"level": -1.0}, "outside what float32"),
        ({"resume": True}, "do not hold this machine"),
        ({"state": torch.rand(2, 2)}, "whole numbers"),
        ({"state": torch.ones(0, dtype=torch.int64)}, "empty"),
        ({"rule": torch.sum}, "keep the state's shape"),
        ({"rule": lambda x: None}, "returned None"),
        ({"rule": lambda x: x / 2}, "result must hold whole numbers"),
        ({"rule": lambda x: x + 300, "state": glider().bool()}, "fit the state's"),
        ({"rule": lambda x: x + 10**7}, "Pass largest="),
    ],
)
def test_a_setting_that_cannot_work_is_refused_and_the_weight_kept(change, cause):
    weight = nn.Parameter(torch.zeros(32, 32))
    given = {"weight": lambda w: w, "rule": LIFE, "state": glider(), "optimizer": Adam} | change
    given |= {"optimizer": given["optimizer"]([weight]), "weight": given["weight"](weight)}
    with pytest.raises(InputError, match=cause):
        lab.Machine(**given)
    assert not weight.any()


def test_a_single_copy_refuses_a_gradient_that_its_dtype_cannot_hold():
    weight = nn.Parameter(torch.zeros(8, 8, dtype=torch.float16))
    machine = lab.Machine(weight, LIFE, glider(), SGD([weight], lr=1e-6))
    with pytest.raises(InputError, match="overflows float16"):
        machine.loss()


def test_a_learning_rate_that_outgrows_the_level_is_refused_before_the_step():
    loop = Loop("adamw").attach().run(3)
    loop.optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(InputError, match=r"learning rate of 0\.1"):
        loop.machine.loss()


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_task_that_overpowers_the_machine_gives_an_error_and_never_a_wrong_state(name):
    loop = Loop(name).attach()
    loop.task = lambda: loop.model.hidden.weight[:4].flatten() @ torch.linspace(-50, 50, 192)
    with pytest.raises(InputError, match="lost its state"):
        loop.run(20)
