"""Random honest programs raise no alarm, and a fault planted in one is named at its line."""

import os

import torch
import torch.nn.functional as F
from audit.kit import assert_clean
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import phantomgrad as pg

# Each maps the 6 by 6 tensors h and w to another.
OPERATORS = """
h + w; h - w; h * w; h / (2 + w * w); h @ w; h.sin(); h.cos(); h.tanh(); h.sigmoid(); h.atan()
h.erf(); h.abs(); h.neg(); h.square(); (1 + h * h).sqrt(); (1 + h * h).rsqrt(); (1 + h * h).log()
h.tanh().exp(); h.tanh().expm1(); h.abs().log1p(); h.asinh(); h.tanh().sinh(); h.atan2(w + 3)
h.hypot(w); h.logaddexp(w); h.maximum(w); h.minimum(w); h.lerp(w, 0.3); h.addcmul(h, w)
h.clamp(-1, 1); F.relu(h); F.gelu(h); F.silu(h); F.mish(h); F.elu(h); F.selu(h); F.softplus(h)
F.leaky_relu(h); F.hardswish(h); F.logsigmoid(h); F.softsign(h); F.prelu(h, w[0])
h.softmax(1); h.log_softmax(0); h.cumsum(1); h.tanh().cumprod(0); h.logcumsumexp(1); h.sort(1)[0]
h - h.mean(0); h + h.amax(1, keepdim=True); h + h.var(0); h * h.std(); h + h.logsumexp(0)
h + h.median(0)[0]; h + h.topk(1)[0]; h + h.norm(dim=0); h + h.tanh().prod(0); h + h.trace()
h.t(); h.flip(0); h.roll(1, 1); h.tril(); h[order]; h.gather(1, order.expand(6, 6))
torch.cat([h[3:], w[:3]]); torch.stack(h.unbind(1)); h.reshape(4, 9).t().reshape(6, 6)
h.masked_fill(w > 0, 0.5); torch.where(w > 0, h, w); h.index_add(0, order // 2, w)
h.scatter(0, order[:, None].expand(6, 6), w) + h; h.clone().mul_(w).add_(1); h + h.diagonal()
F.layer_norm(h, (6,), w[0]); F.rms_norm(h, (6,)); F.group_norm(h, 2); F.normalize(h)
F.batch_norm(h, None, None, training=True); F.dropout(h, 0.2); F.linear(h, w, w[0])
F.conv1d(h, w[:, :, None]); F.conv2d(h[None], w[None, None, :3, :3], padding=1)[0]
F.max_pool1d(h, 3, 1, 1); F.avg_pool1d(h, 3, 1, 1); F.pad(h[:, :4], (1, 1), "reflect")
F.interpolate(h[None, :, :3], 6, mode="linear")[0]; F.embedding(order, h)
F.scaled_dot_product_attention(h[None, None], w[None, None], h[None, None])[0, 0]
torch.einsum("ij,kj->ik", h, w); torch.cdist(h, w); torch.fft.fft(h).real; F.glu(h.repeat(1, 2))
torch.linalg.solve(w @ w.t() + torch.eye(6), h); h.double().to(h.dtype)
h - h.max().detach() + h.max().detach()
checkpoint(F.dropout, h, 0.2, use_reentrant=False); checkpoint(torch.sin, h, use_reentrant=True)
"""
OPERATORS = [text.strip() for text in OPERATORS.strip().replace("\n", ";").split(";")]

FAULTS = {
    "h = h + ((2.0**30 + h) - 2.0**30)": "rounding",
    "h = h + torch.stack([y * 0 + 1e9, w, y * 0 - 1e9]).sum(0)": "rounding",
    "h = h + h.detach()": "stop-gradient",
    "h = h + w.data": "stop-gradient",
    "h = h + torch.tensor(h.tolist())": "stop-gradient",
    "h = h * w.square().mean().item()": "stop-gradient",
    "h = Halved.apply(h)": "wrong-backward",
    "h = h.index_put((order // 2,), h + w)": "wrong-backward",
    "h = h.clone(); h.register_hook(torch.neg)": "gradient-hook",
    "h = checkpoint(F.dropout, h, use_reentrant=False, preserve_rng_state=False)": "recompute",
    "h = h + (w * 0).sqrt()": "precision",
}
EXAMPLES = int(os.environ.get("EXAMPLES", 120))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        return u.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def build(statements, seed, autocast=False):
    """The statements are lines 2 and on of a file called <program>."""
    torch.manual_seed(seed)
    weights = {
        "v": torch.randn(6, 6, requires_grad=True),
        "w": torch.randn(6, 6, requires_grad=True),
    }
    names = weights | {"torch": torch, "F": F, "checkpoint": checkpoint, "Halved": Halved}
    names |= {"order": torch.randperm(6), "y": torch.randn(6, 6)}
    source = "\n    ".join(["def program(h):", *statements, "return F.mse_loss(h, y)"])
    exec(compile(source, "<program>", "exec"), names)

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return names["program"](weights["v"] * 1)

    return loss, weights


def honest(expressions):
    # The skip connection keeps a path alive past operators that saturate.
    return [f"h = 0.7 * ({expression}).float() + 0.5 * h" for expression in expressions]


programs = st.lists(st.sampled_from(OPERATORS), min_size=2, max_size=8)


def test_the_pool_is_large_and_each_operator_is_clean():
    assert len(set(OPERATORS)) >= 60
    for expression in OPERATORS:
        assert_clean(pg.audit(*build(honest([expression]), 0)))


@settings(max_examples=EXAMPLES)
@given(programs, st.integers(0, 999), st.booleans())
def test_random_honest_program_raises_no_alarm(expressions, seed, autocast):
    loss, weights = build(honest(expressions), seed, autocast)
    loss().backward()
    assume(all(w.grad is None or w.grad.isfinite().all() for w in weights.values()))
    assert_clean(pg.audit(loss, weights))


@settings(max_examples=EXAMPLES)
@given(programs, st.integers(0, 999), st.sampled_from(sorted(FAULTS)), st.data())
def test_planted_fault_is_named_at_its_line(expressions, seed, fault, data):
    statements = honest(expressions)
    place = data.draw(st.integers(0, len(statements)))
    statements.insert(place, fault)
    report = pg.audit(*build(statements, seed))
    assert [(f.rule, f.file, f.line) for f in report.findings] == [
        (FAULTS[fault], "<program>", place + 2)
    ], report
