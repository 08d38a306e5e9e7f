"""torch itself: its optimizers, its compiler, and the operators with unusual gradients."""

import torch
import torch.nn.functional as F
from kit import mlp, program, train
from torch import nn, optim
from torch.ao import quantization
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

LIBRARIES = ["torch"]


def regress(model, forward=None, optimizer=None, shape=(16, 8)):
    def loss():
        out = (forward or model)(torch.randn(shape))
        return F.mse_loss(out, torch.randn_like(out))

    train(model, loss, optimizer)


@program(
    each={
        "sgd_nesterov": lambda p: optim.SGD(p, 0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
        "adamw_fused": lambda p: optim.AdamW(p, fused=True, amsgrad=True),
        "nadam_foreach": lambda p: optim.NAdam(p, foreach=True),
        "adagrad_fused": lambda p: optim.Adagrad(p, fused=True),
        "rmsprop_centered": lambda p: optim.RMSprop(p, centered=True, momentum=0.5),
        "adafactor": optim.Adafactor,
        "rprop": optim.Rprop,
        "muon": optim.Muon,
    }
)
def optimizer(make):
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 4, bias=False))
    regress(model, optimizer=make(model.parameters()))


@program()
def lbfgs():
    model, x, y = mlp(4, 8, 1), torch.randn(32, 4), torch.randn(32, 1)
    solver = optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        solver.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(3):
        solver.step(closure)


@program()
def sparse_adam():
    table, query = nn.Embedding(20, 4, sparse=True), nn.Linear(2, 4)
    sparse, dense = optim.SparseAdam(table.parameters()), optim.Adam(query.parameters())
    for tokens in torch.randint(20, (6, 64)):
        F.mse_loss(query(torch.randn(64, 2)), table(tokens)).backward()
        for solver in (sparse, dense):
            solver.step()
            solver.zero_grad()


@program()
def embedding_with_max_norm():
    """The lookup rescales its own weight, as documented."""
    model = nn.Sequential(nn.Embedding(20, 8, max_norm=1.0), nn.Linear(8, 20))
    tokens = torch.randint(20, (64,))
    train(model, lambda: F.cross_entropy(model(tokens), tokens.roll(1)))


@program(each={name: name for name in ("aot_eager", "inductor")})
def compiled(backend):
    first, rest = nn.Linear(8, 16), nn.Sequential(nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    fast = torch.compile(rest, backend=backend)
    regress([first, rest], lambda x: fast(first(x)))


@program()
def torchscript():
    first, rest = nn.Linear(8, 16), torch.jit.script(mlp(16, 16, 4))
    regress([first, rest], lambda x: rest(first(x)))


@program()
def transformer_under_autocast():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    regress(model, forward, shape=(4, 6, 16))


@program(each={"reentrant": True, "hooks": False})
def checkpointed(is_reentrant):
    first, rest = nn.Linear(8, 16), nn.Sequential(nn.Dropout(0.2), mlp(16, 16, 4))
    regress([first, rest], lambda x: checkpoint(rest, first(x), use_reentrant=is_reentrant))


@program(each={"lstm": nn.LSTM, "gru": nn.GRU})
def recurrent(kind):
    first, cells = nn.Linear(8, 8), kind(8, 8, num_layers=2, dropout=0.1, bidirectional=True)
    regress([first, cells], lambda x: cells(first(x))[0], shape=(5, 4, 8))


@program(
    each={
        "spectral_norm": parametrizations.spectral_norm,
        "weight_norm": parametrizations.weight_norm,
        "orthogonal": parametrizations.orthogonal,
        "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    }
)
def parametrized(wrap):
    regress(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), wrap(nn.Linear(8, 8))))


@program()
def convolutions_and_pooling():
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bicubic"), nn.Conv2d(4, 2, 1))
    regress(model, shape=(4, 3, 10, 10))


@program()
def ctc():
    model, targets = mlp(8, 16, 6), torch.randint(1, 6, (4, 3))

    def loss():
        scores = model(torch.randn(10, 4, 8)).log_softmax(-1)
        return F.ctc_loss(scores, targets, [10] * 4, [3] * 4)

    train(model, loss)


@program()
def gradient_penalty():
    critic = mlp(8, 16, 1)

    def loss():
        x = torch.randn(16, 8, requires_grad=True)
        score = critic(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    train(critic, loss)


@program()
def meta_learning():
    model = mlp(1, 16, 1)

    def error(weights, x):
        return F.mse_loss(functional_call(model, weights, x), x.sin())

    def after_adapting(support, query):
        weights = dict(model.named_parameters())
        slopes = grad(error)(weights, support)
        return error({name: weights[name] - 0.1 * slopes[name] for name in weights}, query)

    train(model, lambda: vmap(after_adapting)(*torch.randn(2, 4, 8, 1)).mean())


@program()
def reparameterised_samples():
    encoder = mlp(8, 16, 6)

    def loss():
        a, b = (F.softplus(encoder(torch.randn(16, 8))) + 0.5).chunk(2, dim=1)
        draws = [torch.distributions.Gamma(a, b), torch.distributions.Beta(a, b)]
        return sum((draw.rsample() - 0.3).square().mean() for draw in draws)

    train(encoder, loss)


@program("straight-through")
def hard_gumbel_softmax():
    chooser, decoder = nn.Linear(8, 6), nn.Linear(6, 8)
    regress([chooser, decoder], lambda x: decoder(F.gumbel_softmax(chooser(x), hard=True)))


@program("straight-through")
def quantisation_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    regress(quantization.prepare_qat(model))
