"""Custom functions whose work no dispatch mode sees, as a Triton or CUDA kernel's is."""

import pytest
import torch
import torch.nn.functional as F
from audit.kit import assert_clean
from torch import nn

import phantomgrad as pg

pytestmark = pytest.mark.usefixtures("either_size")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def unseen(work, *tensors):
    """Like a kernel, this takes addresses, and fills memory behind the dispatcher's back."""
    tensors[0].data_ptr()
    with torch._C._DisableTorchDispatch():
        return work(*(t.float() if t.is_floating_point() else t for t in tensors))


def silu(calls, slope=1.0):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(x.dtype)
            ctx.save_for_backward(x)
            return unseen(F.silu, x).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            calls.append(grad.dtype)
            (x,) = ctx.saved_tensors
            s = x.float().sigmoid()
            return grad.copy_(grad * s * (1 + slope * x * (1 - s)))

    return Silu.apply


def cross_entropy(factor=1.0):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            ctx.save_for_backward(logits, labels)
            return unseen(F.cross_entropy, logits, labels)

        @staticmethod
        def backward(ctx, grad):
            logits, labels = ctx.saved_tensors
            slope = logits.float().softmax(1) - F.one_hot(labels, logits.shape[1])
            return (factor * grad * slope / len(labels)).to(logits.dtype), None

    return CrossEntropy.apply


def network(dtype, layers, activation, criterion=F.cross_entropy):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(32, 32) for _ in range(layers)).to(dtype)
    x, labels = 2 * torch.randn(128, 32, dtype=dtype), torch.randint(32, (128,))

    def loss():
        h = x
        for layer in model:
            h = h + activation(layer(h)) / 2
        return 64 * criterion(h, labels)

    return loss, model


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_gets_only_its_own_dtype(dtype):
    calls = []
    loss, model = network(dtype, 2, silu(calls), cross_entropy())
    assert_clean(pg.audit(loss, model))
    report = pg.audit(lambda: loss() + ((2.0**30 + model[0].bias[0].float()) - 2.0**30), model)
    assert [finding.rule for finding in report.findings] == ["rounding"]
    assert set(calls) == {dtype}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("faulty", [(silu([], slope=0.0),), (F.silu, cross_entropy(factor=1.2))])
def test_wrong_kernel_is_found_in_its_own_dtype(dtype, faulty):
    report = pg.audit(*network(dtype, 2, *faulty))
    assert [finding.rule for finding in report.findings] == ["wrong-backward"]


def test_kernel_gets_secants_once_for_each_shape():
    def calls_with(layers):
        calls = []
        assert_clean(pg.audit(*network(torch.float32, layers, silu(calls))))
        return len(calls)

    # The step's own two calls, a nudged and up to two plain forwards, and one more pair.
    assert calls_with(9) - calls_with(1) <= 8 * 7


def test_kernel_that_is_wrong_only_in_an_early_call_is_found():
    saved = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            saved.append(x.detach().clone())
            return unseen(torch.square, x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * saved[-1]

    report = pg.audit(*network(torch.float32, 2, lambda h: Square.apply(h.tanh())))
    assert [finding.rule for finding in report.findings] == ["wrong-backward"]
