"""A gradient that is carried across a cut by hand is judged by what arrives at the weights."""

import pytest
import torch
import torch.nn.functional as F
from loop.loops import alarms, batches, mlp, sgd, vanish, watched


def cached(in_hook, encode=lambda model, x: model(x), head=lambda codes: 0, sign=1):
    optimizer = sgd(model := mlp())
    for x, _ in batches(5, size=8):
        chunks = x.chunk(2)
        with torch.no_grad():
            codes = [encode(model, chunk) for chunk in chunks]
        codes = [code.requires_grad_() for code in codes]
        loss = F.cross_entropy(codes[0] @ codes[1].T, torch.arange(4)) + head(codes[0])
        cache = torch.autograd.grad(loss, codes)

        @torch.enable_grad()
        def replay(_=None, chunks=chunks, cache=cache):
            for chunk, gradient in zip(chunks, cache, strict=True):
                (encode(model, chunk) * sign * gradient).sum().backward()

        optimizer.zero_grad()
        if in_hook:
            loss = loss.detach().requires_grad_()
            loss.register_hook(replay)
            loss.backward()
        else:
            replay()
        optimizer.step()
    return model


@pytest.mark.parametrize("in_hook", [True, False])
def test_an_exact_cache_is_clean_and_hides_no_phantom(in_hook):
    report = watched(cached, in_hook)
    assert (report.ok, report.complete) == (True, True), str(report)
    in_model = watched(cached, in_hook, lambda model, x: model(x) + vanish(model[2].bias))
    assert [finding.rule for finding in alarms(in_model)] == ["rounding"]


def test_a_cache_that_is_replayed_wrongly_is_found():
    assert not watched(cached, True, lambda model, x: model(x), lambda _: 0, -1).ok


@pytest.mark.parametrize("in_hook", [True, False])
def test_a_phantom_in_the_loss_above_the_cache_is_found(in_hook):
    report = watched(cached, in_hook, lambda model, x: model(x), lambda code: vanish(code).sum())
    assert "rounding" in [finding.rule for finding in alarms(report)]
