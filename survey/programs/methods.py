"""Published methods whose update is, on purpose, not the derivative of their loss."""

import torch
import torch.nn.functional as F
from kit import mlp, program, train
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence

LIBRARIES = ["torch"]
TITLE = "published methods, in plain torch"


@program("detached-target")
def q_learning():
    values = mlp(4, 16, 3)

    def loss():
        state, after = torch.randn(2, 16, 4)
        with torch.no_grad():
            target = torch.rand(16) + 0.9 * values(after).max(dim=1).values
        return F.smooth_l1_loss(values(state).gather(1, torch.randint(3, (16, 1)))[:, 0], target)

    train(values, loss)


@program("detached-target")
def simsiam():
    encoder, predictor = mlp(8, 16, 8), mlp(8, 4, 8)

    def loss():
        a, b = encoder(torch.randn(16, 8) + 0.3 * torch.randn(2, 16, 8))
        pulls = [F.cosine_similarity(predictor(u), v.detach()) for u, v in ((a, b), (b, a))]
        return -sum(pulls).mean()

    train([encoder, predictor], loss)


@program("detached-target")
def self_distillation():
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 5))

    def loss():
        x = torch.randn(16, 8)
        return F.kl_div(
            model(x).log_softmax(1), model(x).softmax(1).detach(), reduction="batchmean"
        )

    train(model, loss)


@program("baseline")
def actor_critic():
    actor, critic = mlp(4, 16, 3), mlp(4, 16, 1)

    def loss():
        state, returns = torch.randn(32, 4), torch.randn(32)
        policy, advantage = Categorical(logits=actor(state)), returns - critic(state)[:, 0]
        return (advantage.square() - advantage.detach() * policy.log_prob(policy.sample())).mean()

    train([actor, critic], loss)


@program("policy-ratio")
def on_policy_ratio():
    actor = mlp(4, 16, 3)

    def loss():
        policy, advantage = Categorical(logits=actor(torch.randn(32, 4))), torch.randn(32)
        chance = policy.log_prob(policy.sample())
        ratio = (chance - chance.detach()).exp()
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    train(actor, loss)


@program("detached-normaliser")
def losses_balanced_by_their_size():
    model = mlp(8, 16, 2)

    def loss():
        first, second = (model(torch.randn(16, 8)) - torch.randn(16, 2)).square().mean(0)
        return first + second * (first / second).detach()

    train(model, loss)


@program("straight-through", "detached-target")
def vq_vae():
    encoder, codebook, decoder = nn.Linear(8, 4), nn.Embedding(6, 4), nn.Linear(4, 8)

    def loss():
        x = torch.randn(64, 8)
        z = encoder(x)
        codes = codebook(torch.cdist(z, codebook.weight).argmin(1))
        error = F.mse_loss(decoder(z + (codes - z).detach()), x)
        error = error + F.mse_loss(codes, z.detach())
        return error + 0.25 * F.mse_loss(z, codes.detach())

    train([encoder, codebook, decoder], loss)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return features.view_as(features)

    @staticmethod
    def backward(ctx, grad):
        return -0.3 * grad


@program("gradient-reversal")
def domain_adversarial():
    body, task, domain = mlp(8, 16, 8), nn.Linear(8, 3), nn.Linear(8, 2)

    def loss():
        features = body(torch.randn(16, 8))
        guess = domain(Reverse.apply(features))
        fooled = F.cross_entropy(guess, torch.randint(2, (16,)))
        return F.cross_entropy(task(features), torch.randint(3, (16,))) + fooled

    train([body, task, domain], loss)


@program("score-function")
def gaussian_policy_gradient():
    actor = mlp(4, 16, 4)

    def loss():
        mean, spread = actor(torch.randn(32, 4)).chunk(2, dim=1)
        policy = Normal(mean, F.softplus(spread))
        action = policy.sample()
        reward = -(action - 1).square().sum(1)
        return -(policy.log_prob(action).sum(1) * (reward - reward.mean())).mean()

    train(actor, loss)


@program("detached-target")
def balanced_divergence():
    """As in Dreamer, the prior moves faster than the posterior does."""
    encoder, dynamics = mlp(8, 16, 6), mlp(4, 6)

    def divergence(posterior, prior):
        return kl_divergence(Categorical(logits=posterior), Categorical(logits=prior)).mean()

    def loss():
        posterior, prior = encoder(torch.randn(16, 8)), dynamics(torch.randn(16, 4))
        fitted = divergence(posterior.detach(), prior)
        return 0.8 * fitted + 0.2 * divergence(posterior, prior.detach())

    train([encoder, dynamics], loss)


@program("detached-input")
def first_order_meta_learning():
    model = mlp(1, 16, 1)

    def error(weights):
        x = torch.randn(8, 1)
        return F.mse_loss(torch.func.functional_call(model, weights, x), x.sin())

    def loss():
        weights = dict(model.named_parameters())
        for _ in range(2):
            slopes = torch.autograd.grad(error(weights), [*weights.values()])
            weights = {n: weights[n] - 0.1 * g for n, g in zip(weights, slopes, strict=True)}
        return error(weights)

    train(model, loss)


@program("detached-target", "detached-normaliser")
def mean_flow():
    velocity = mlp(9, 32, 8)

    def loss():
        (image, noise), time = torch.randn(2, 16, 8), torch.rand(16, 1)
        point = torch.cat([torch.lerp(image, noise, time), time], 1)
        direction = torch.cat([noise - image, torch.ones_like(time)], 1)
        mean, slope = torch.func.jvp(velocity, (point,), (direction,))
        error = (mean - (noise - image - time * slope).detach()).square().sum(1)
        return (error / (error.detach() + 1e-3)).mean()

    train(velocity, loss)


@program("weight-clipping")
def wasserstein_gan():
    maker, critic = mlp(4, 16, 8), mlp(8, 16, 1)
    makers, critics = (torch.optim.RMSprop(m.parameters(), 1e-3) for m in (maker, critic))
    for _ in range(6):
        fake = maker(torch.randn(16, 4))
        critics.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(16, 8))).mean().backward()
        critics.step()
        for weight in critic.parameters():
            weight.data.clamp_(-0.1, 0.1)
        makers.zero_grad()
        critic(fake).mean().neg().backward()
        makers.step()
