import json
import random
import threading

import numpy as np
import pytest
import torch
from audit.kit import Net, assert_clean
from torch import nn

import phantomgrad as pg


def phantom(net):
    return net.loss() + ((2.0**30 + net.body.weight) - 2.0**30).sum()


def state_of(model, generator):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors += [torch.get_rng_state(), generator.get_state()]
    contents = [None if t is None else (t.dtype, t.tolist()) for t in tensors]
    return contents, random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("given", [lambda m: m, lambda m: dict(m.named_parameters())])
def test_audit_leaves_everything_as_it_found_it(raises, given):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    x, generator = torch.randn(8, 4), torch.Generator()
    model[0].weight.grad = grad = torch.ones(4, 4)

    def loss():
        model[0].bias.data.add_(random.random() + np.random.rand())
        model[3].bias.data = model[3].bias.data + 1
        result = model(x + torch.randn(8, 4, generator=generator)).square().mean()
        if raises:
            raise KeyError("the user's own")
        return result

    before, methods = state_of(model, generator), dict(vars(torch.Tensor))
    if raises:
        with pytest.raises(KeyError, match="the user's own"):
            pg.audit(loss, given(model))
    else:
        assert_clean(pg.audit(loss, given(model)))
    assert state_of(model, generator) == before
    assert model[0].weight.grad is grad
    assert dict(vars(torch.Tensor)) == methods


def test_loss_is_computed_once():
    net, calls = Net(), []
    pg.audit(lambda: calls.append(1) or phantom(net), net)
    assert calls == [1]


def test_optimizer_in_a_hook_does_not_step():
    net = Net()
    optimizer = torch.optim.Adam([net.head.bias])
    net.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    before = net.head.bias.clone()
    assert_clean(pg.audit(net.loss, net))
    assert torch.equal(net.head.bias, before)
    assert not optimizer.state


def test_inputs_that_require_grad_get_none():
    net = Net()
    net.x.requires_grad_()
    assert_clean(pg.audit(net.loss, net))
    assert net.x.grad is None


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (lambda net: net, "body.weight"),
        (lambda net: {"w": net.body.weight}, "w"),
        (lambda net: net.named_parameters(), "body.weight"),
        (lambda net: net.parameters(), "0"),
    ],
)
def test_model_may_be_a_module_a_mapping_or_an_iterable(given, name):
    net = Net()
    assert pg.audit(lambda: phantom(net), given(net)).findings[0].params == [name]


def test_only_the_given_parameters_are_judged():
    net = Net()
    assert_clean(pg.audit(lambda: net.loss(net.hidden().detach()), net.head))


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_audit_works_inside_other_contexts(context):
    net = Net()
    with context():
        net.loss()
        assert_clean(pg.audit(net.loss, net))


def test_terms_give_each_summand_its_line_value_and_push():
    net = Net()

    def loss():
        task = net.loss()
        decay = net.head.weight.square().sum()
        return (task + 0.5 * decay) / 2

    task, decay = pg.audit(loss, net).terms
    assert decay.line == loss.__code__.co_firstlineno + 2
    assert decay.value == pytest.approx(net.head.weight.square().sum().item() / 4)
    assert decay.push == {"head.weight": pytest.approx(net.head.weight.norm().item() / 2)}
    (net.loss() / 2).backward()
    assert task.value == pytest.approx(net.loss().item() / 2)
    assert task.push == pytest.approx({n: p.grad.norm().item() for n, p in net.named_parameters()})


def test_scalar_phantom_is_a_term_of_value_zero():
    net = Net()
    report = pg.audit(lambda: net.loss() + ((2.0**30 + net.head.bias[0]) - 2.0**30), net)
    assert (report.terms[-1].value, report.terms[-1].push) == (0, {"head.bias": 1})


def test_json_follows_the_contract():
    net = Net()
    data = json.loads(pg.audit(lambda: phantom(net), net).to_json())
    (finding,) = data["findings"]
    assert (data["schema"], data["ok"], data["unchecked"]) == (1, False, [])
    assert (finding["rule"], finding["severity"], finding["step"]) == ("rounding", "error", None)
    assert finding["line"] == phantom.__code__.co_firstlineno + 1
    assert finding["params"] == ["body.weight"]
    assert finding["stack"][0]["file"] == finding["file"]


def test_assert_faithful_raises_with_the_report():
    net = Net()
    pg.assert_faithful(net.loss, net)
    with pytest.raises(AssertionError, match=r"error\[rounding\]"):
        pg.assert_faithful(lambda: phantom(net), net)


def test_accepted_finding_stays_in_the_report(tmp_path):
    net, config = Net(), tmp_path / "pyproject.toml"
    config.write_text("")
    entry = pg.audit(lambda: phantom(net), net, config=config).findings[0].entry
    config.write_text(entry.rpartition("reason")[0] + 'reason = "a specimen"')
    report = pg.audit(lambda: phantom(net), net, config=config)
    assert report.ok
    assert report.findings[0].accepted == "a specimen"


def test_graph_from_before_the_audit_is_unchecked_and_still_usable():
    net = Net()
    hidden = net.hidden()
    report = pg.audit(lambda: net.loss(hidden), net)
    assert report.ok
    assert "not recorded" in report.unchecked[0].reason
    assert not pg.audit(lambda: net.loss(hidden), net, strict=True).ok
    hidden.sum().backward()


def test_work_on_another_thread_is_unchecked():
    net, box = Net(), []

    def loss():
        worker = threading.Thread(target=lambda: box.append(net.hidden()))
        worker.start()
        worker.join()
        return net.loss(box[0])

    assert not pg.audit(loss, net).complete


def test_step_too_large_for_the_memory_budget_is_unchecked(monkeypatch):
    monkeypatch.setenv("PHANTOMGRAD_MEMORY_MB", "0.0005")
    net = Net()
    report = pg.audit(lambda: phantom(net), net)
    assert "would not fit" in report.unchecked[0].reason


def test_long_graph_does_not_recurse():
    weight = torch.ones(2, requires_grad=True)

    def loss():
        state = weight
        for _ in range(3000):
            state = state.sin()
        return state.sum()

    assert_clean(pg.audit(loss, [weight]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda net: net.logits(), r"not a real scalar: it has shape \(10, 4\)"),
        (lambda net: net.loss().item(), "returned a float"),
        (lambda net: (net.loss(), net.x), "returned a tuple"),
        (lambda net: net.x.sum(), "depends on no trainable tensor"),
        (lambda net: net.loss().detach(), "no graph.*leaves the graph at .*test_api.py"),
        (lambda net: net.loss() / 0, "infinite.*`div` first makes it"),
        (lambda net: net.loss(net.hidden() * torch.full((8,), torch.nan)), "already in the data"),
    ],
)
def test_unusable_loss_is_explained(loss, message):
    net = Net()
    with pytest.raises(pg.InputError, match=message):
        pg.audit(lambda: loss(net), net)


def test_nan_is_traced_to_its_line():
    net = Net()

    def loss():
        logs = net.hidden().log()
        return net.loss(logs * 2)

    line = loss.__code__.co_firstlineno + 1
    with pytest.raises(pg.InputError, match=f"NaN.*`log` first makes it at .*:{line}"):
        pg.audit(loss, net)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda net: (net.loss(), net), "loss_fn is a Tensor"),
        (lambda net: (net, net.loss), "model is a method"),
        (lambda net: (net.loss, net.state_dict()), "nothing to train"),
        (lambda net: (net.loss, net.requires_grad_(False)), "nothing to train"),
        (lambda net: (net.loss, [net.hidden()]), "computed from others"),
        (lambda net: (net.loss, {"w": 3}), "holds a int"),
        (lambda net: (net.loss, nn.LazyLinear(2)), "not initialised"),
    ],
)
def test_unusable_arguments_are_explained(arguments, message):
    with pytest.raises(pg.InputError, match=message):
        pg.audit(*arguments(Net()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_audit_on_a_gpu():
    net = Net().cuda()
    assert_clean(pg.audit(lambda: net.loss(nn.functional.dropout(net.hidden())), net))
    assert [f.rule for f in pg.audit(lambda: phantom(net), net).findings] == ["rounding"]
