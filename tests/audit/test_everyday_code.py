"""Honest layers and losses of many kinds, in the dtypes that people train in."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from audit.kit import Net, assert_clean
from torch import distributions as D
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

import phantomgrad as pg

RECIPES = []


def recipe(make):
    RECIPES.append(make)
    return make


def mlp(*sizes):
    layers = [m for a, b in itertools.pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@recipe
def packed_recurrent_layers(x):
    model = nn.ModuleList([nn.LSTM(8, 8, 2, dropout=0.1, bidirectional=True), nn.GRU(16, 4)])

    def loss():
        packed = rnn.pack_padded_sequence(x.view(4, 4, 8), [4, 2, 3, 1], enforce_sorted=False)
        return model[1](model[0](packed)[0])[1].square().mean()

    return model, loss


@recipe
def dense_lstm(x):
    model = nn.LSTM(8, 8, batch_first=True)
    return model, lambda: model(x.view(4, 4, 8))[0].square().mean()


@recipe
def transformer_with_padding(x):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    return model, lambda: (model(x.view(2, 8, 8), None, padding)[~padding] - 1).abs().mean()


@recipe
def parametrised_and_pruned(x):
    model = mlp(8, 8, 8, 8)
    parametrizations.weight_norm(model[0])
    parametrizations.orthogonal(model[2])
    prune.l1_unstructured(model[4], "weight", 0.5)
    return model, lambda: model(x).square().mean()


@recipe
def confident_binary_cross_entropy(x):
    model = mlp(8, 8, 1)

    def loss():
        logits = (model(x) + 9 * x[:, :1]).float()
        with torch.autocast("cpu", enabled=False):
            return F.binary_cross_entropy(logits.sigmoid(), (x[:, :1] > 0).float())

    return model, loss


@recipe
def variational_autoencoder(x):
    model = nn.ModuleList([mlp(8, 8, 4), mlp(2, 8, 8)])

    def loss():
        mean, spread = model[0](x).float().chunk(2, 1)
        posterior = D.Normal(mean, F.softplus(spread))
        divergence = D.kl_divergence(posterior, D.Normal(0.0, 1.0)).mean()
        return F.mse_loss(model[1](posterior.rsample()), x) + divergence

    return model, loss


@recipe
def gamma_and_gumbel_samples(x):
    model = mlp(8, 4)

    def loss():
        z = model(x).float()
        return (D.Gamma(z.exp(), 1.0).rsample() * F.gumbel_softmax(z)).mean()

    return model, loss


@recipe
def clipped_policy_gradient(x):
    model, old = mlp(8, 8, 3), torch.full((16,), -1.1)
    actions, advantage = torch.randint(3, (16,)), x[:, 0] - x[:, 0].mean()

    def loss():
        policy = D.Categorical(logits=model(x))
        ratio = (policy.log_prob(actions) - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return -gain.mean() - 0.01 * policy.entropy().mean()

    return model, loss


@recipe
def contrastive_with_a_hot_temperature(x):
    model = mlp(8, 16, 8)

    def loss():
        a, b = F.normalize(model(x)), F.normalize(model(x + 0.1))
        return F.cross_entropy(100 * a @ b.T, torch.arange(16), label_smoothing=0.1)

    return model, loss


@recipe
def sinkhorn_in_the_log_domain(x):
    model = mlp(8, 8)

    def loss():
        cost = torch.cdist(model(x).float(), x.flip(0)) / 0.05
        u = v = torch.zeros(16)
        for _ in range(10):
            u = -(v[None] - cost).logsumexp(1)
            v = -(u[:, None] - cost).logsumexp(0)
        return ((u[:, None] + v - cost).exp() * cost).sum()

    return model, loss


@recipe
def meta_learning(x):
    model = mlp(8, 8, 1)

    def loss():
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(
            model(x).square().mean(), list(weights.values()), create_graph=True
        )
        tuned = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), slopes, strict=True)}
        return (torch.func.functional_call(model, tuned, x) - 1).square().mean()

    return model, loss


@recipe
def gradient_penalty_through_convolutions(x):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.BatchNorm2d(4), nn.MaxPool2d(2)
    )

    def loss():
        image = x.view(4, 2, 4, 4).clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(image).square().sum(), image, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return model, loss


@recipe
def forward_mode_inside(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    return model, lambda: torch.func.jvp(model, (x,), (x.sign(),))[1].square().mean()


@recipe
def routed_experts(x):
    model = nn.ModuleList([nn.Linear(8, 3), *(mlp(8, 8, 8) for _ in range(3))])

    def loss():
        gates, chosen = model[0](x).softmax(1).topk(2)
        out = torch.zeros(16, 8)
        for index, expert in enumerate(model[1:]):
            rows, slots = torch.where(chosen == index)
            out.index_add_(0, rows, (expert(x[rows]) * gates[rows, slots, None]).float())
        return out.square().mean()

    return model, loss


@recipe
def bags_and_tied_tables(x):
    model = nn.ModuleList([nn.EmbeddingBag(9, 8, mode="max"), nn.Embedding(9, 8, sparse=True)])
    tokens = torch.randint(9, (16, 3))
    return model, lambda: F.cross_entropy(
        (model[0](tokens) + model[1](tokens[:, 0])) @ model[0].weight.T, tokens[:, 1]
    )


@recipe
def complex_weights(x):
    model = nn.ParameterList([torch.randn(5, 5, dtype=torch.cfloat)])
    return (
        model,
        lambda: torch.fft.irfft(torch.fft.rfft(x.float()) @ model[0].conj()).square().mean(),
    )


@recipe
def high_frequencies_and_large_targets(x):
    model = mlp(8, 8, 1)
    return (
        model,
        lambda: (
            F.mse_loss(model(x).float() * 30 + 5e4, 5e4 + 30 * x[:, :1].float())
            + (1e3 * model[0].weight.float()).sin().sum()
        ),
    )


@recipe
def matrix_functions(x):
    model = mlp(8, 8)

    def loss():
        h = model(x).float()
        with torch.autocast("cpu", enabled=False):
            gram = h.T @ h / 16 + torch.eye(8)
            return torch.linalg.svdvals(h).sum() + gram.logdet() + torch.matrix_exp(-gram).trace()

    return model, loss


@recipe
def running_statistics_kept_by_hand(x):
    model = mlp(8, 8)
    model.register_buffer("mean", torch.zeros(8))

    def loss():
        h = model(x)
        result = (h - model.mean.clone()).square().mean()
        with torch.no_grad():
            model.mean.lerp_(h.mean(0).float(), 0.1)
        return result

    return model, loss


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", RECIPES)
def test_recipe_is_clean(make, autocast):
    torch.manual_seed(0)
    model, compute = make(torch.randn(16, 8))

    def loss():
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return compute()

    try:
        loss().backward()
    except RuntimeError as error:
        if autocast is None:
            raise
        pytest.skip(f"torch itself cannot run it: {error}")
    assert_clean(pg.audit(loss, model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_raises_no_alarm_before_or_after_it_optimises():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.BatchNorm1d(8)))
    x = torch.randn(16, 8)
    reports = [pg.audit(lambda: model(x).sin().mean(), model) for _ in range(4)]
    assert_clean(reports[0])
    assert all(report.ok for report in reports)
    assert_clean(reports[-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_optimised_torchscript_hides_neither_a_phantom_nor_a_detach():
    net, scripted = Net(), torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))

    def rules(hidden):
        report = pg.audit(lambda: net.loss(scripted(hidden())), nn.ModuleList([net, scripted]))
        return [finding.rule for finding in report.findings]

    for _ in range(4):
        assert rules(lambda: net.hidden() + ((2.0**30 + net.body.bias) - 2.0**30)) == ["rounding"]
    for _ in range(4):
        assert rules(lambda: net.hidden().detach()) == ["stop-gradient"]


def test_dirichlet_samples_are_trusted_and_hide_nothing_before_them():
    weight = torch.ones(3, requires_grad=True)
    assert_clean(pg.audit(lambda: D.Dirichlet(weight).rsample()[0], [weight]))
    report = pg.audit(
        lambda: D.Dirichlet(1 + ((2.0**30 + weight) - 2.0**30)).rsample()[0], [weight]
    )
    assert [finding.rule for finding in report.findings] == ["rounding"]
