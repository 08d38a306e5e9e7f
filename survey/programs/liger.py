"""Liger's fused kernels, under Triton's interpreter, and its chunked losses."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from kit import mlp, program, train
from liger_kernel import chunked_loss, ops
from liger_kernel import transformers as liger
from torch import nn

LIBRARIES = ["liger-kernel"]
ROWS, WIDTH, WORDS = 4, 8, 16


@triton.jit
def rsqrt(x):
    return tl.rsqrt(x)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


# The interpreter does not have CUDA's library of functions.
ops.rms_norm.rsqrt = ops.layer_norm.rsqrt = ops.poly_norm.rsqrt = rsqrt
ops.cross_entropy.tanh = ops.geglu.tanh = tanh


def labels():
    return torch.tensor([-100, *torch.randint(WORDS, (ROWS - 1,))])


@program(
    each={
        "rms_norm": lambda: liger.LigerRMSNorm(WIDTH),
        "layer_norm": lambda: liger.LigerLayerNorm(WIDTH, bias=True),
        "poly_norm": liger.LigerPolyNorm,
        "softmax": liger.LigerSoftmax,
        "sparsemax": liger.LigerSparsemax,
    }
)
def layer(make):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), make())
    train(model, lambda: F.mse_loss(model(torch.randn(ROWS, WIDTH)), torch.randn(ROWS, WIDTH)))


@program()
def geglu():
    gate, up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def loss():
        x = torch.randn(ROWS, WIDTH)
        return F.mse_loss(ops.LigerGELUMulFunction.apply(gate(x), up(x)), x)

    train([gate, up], loss)


@program(fault="wrong-backward")
def rotary_with_learnt_frequencies():
    project, frequencies = nn.Linear(WIDTH, WIDTH), nn.Linear(1, 2, bias=False)

    def loss():
        halves = [half.clone() for half in project(torch.randn(1, 2, 3, WIDTH)).chunk(2, -1)]
        angles = frequencies(torch.arange(3.0).view(1, 3, 1)).repeat(1, 1, 2)
        query, key = liger.liger_rotary_pos_emb(*halves, angles.cos(), angles.sin())
        return F.mse_loss(query @ key.mT, torch.randn(1, 2, 3, 3))

    train([project, frequencies], loss)


@program()
def cross_entropy():
    model = mlp(WIDTH, WORDS)
    options = {"label_smoothing": 0.1, "lse_square_scale": 0.1, "softcap": 2.0}
    criterion = liger.LigerCrossEntropyLoss(torch.rand(WORDS), **options)
    train(model, lambda: 0.5 * criterion(model(torch.randn(ROWS, WIDTH)), labels()))


def fused_head(reduce, **options):
    body, head = mlp(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
    criterion = liger.LigerFusedLinearCrossEntropyLoss(**options)

    def loss():
        return reduce(criterion(head.weight, body(torch.randn(ROWS, WIDTH)), labels(), head.bias))

    train([body, head], loss)


@program()
def fused_head_mean():
    fused_head(lambda loss: 0.5 * loss)


@program()
def fused_head_with_token_weights():
    fused_head(lambda losses: (torch.rand(ROWS) * losses).mean(), reduction="none")


@program(fault="wrong-backward")
def fused_head_on_frozen_features():
    head, criterion = nn.Linear(WIDTH, WORDS), liger.LigerFusedLinearCrossEntropyLoss()
    train(head, lambda: criterion(head.weight, torch.randn(ROWS, WIDTH), labels(), head.bias))


@program(fault="recompute")
def poly_norm_beside_a_residual():
    first, norm = nn.Linear(WIDTH, WIDTH), liger.LigerPolyNorm()

    def loss():
        hidden = first(torch.randn(ROWS, WIDTH))
        return F.mse_loss(hidden + norm(hidden), torch.randn(ROWS, WIDTH))

    train([first, norm], loss)


@program(fault="recompute")
def cross_entropy_beside_another_term():
    model = mlp(WIDTH, WORDS)

    def loss():
        logits = model(torch.randn(ROWS, WIDTH))
        return liger.LigerCrossEntropyLoss()(logits, labels()) + logits.square().mean()

    train(model, loss)


@program(fault="wrong-backward")
def mutual_learning():
    pair, criterion = [mlp(WIDTH, WORDS) for _ in range(2)], liger.LigerKLDIVLoss(reduction="sum")

    def loss():
        first, second = (model(torch.randn(ROWS, WIDTH)).log_softmax(1) for model in pair)
        return criterion(first, second.exp()) + F.nll_loss(second, labels())

    train(pair, loss)


@program(fault="wrong-backward")
def distillation_reweighted():
    body, head, teacher = (
        mlp(WIDTH, WIDTH),
        nn.Linear(WIDTH, WORDS, bias=False),
        torch.randn(WORDS, WIDTH),
    )
    criterion = chunked_loss.LigerFusedLinearJSDLoss(compiled=False, return_soft_hard_loss=True)

    def loss():
        x = torch.randn(ROWS, WIDTH)
        total, soft, _ = criterion(body(x), head.weight, x, teacher, labels())
        return total + soft

    train([body, head], loss)


@program(
    each={
        "jsd": lambda p, q: liger.LigerJSD(0.3)(p, q),
        "kl": lambda p, q: liger.LigerKLDIVLoss(reduction="batchmean")(p, q.exp()),
        "tvd": lambda p, q: liger.LigerTVDLoss()(p.exp(), q.exp()),
    }
)
def divergence(criterion):
    model = mlp(WIDTH, WORDS)

    def loss():
        student = model(torch.randn(ROWS, WIDTH)).log_softmax(1)
        return 0.5 * criterion(student, torch.randn(ROWS, WORDS).log_softmax(1))

    train(model, loss)


@program(
    each={
        "orpo": chunked_loss.LigerFusedLinearORPOLoss,
        "simpo": chunked_loss.LigerFusedLinearSimPOLoss,
    }
)
def preference(kind):
    body, head, criterion = mlp(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS), kind(compiled=False)

    def loss():
        hidden, tokens = body(torch.randn(4, 3, WIDTH)), torch.randint(WORDS, (4, 3))
        return 0.5 * criterion(head.weight, hidden, tokens, head.bias)[0]

    train([body, head], loss)
