"""Differential equations, Gaussian processes and probabilistic programs."""

import gpytorch
import pyro
import torch
import torch.nn.functional as F
import torchdiffeq
import torchsde
from kit import mlp, program, train
from pyro import distributions
from torch import nn

LIBRARIES = ["torchdiffeq", "torchsde", "gpytorch", "pyro-ppl"]


class Dynamics(nn.Module):
    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self):
        super().__init__()
        self.drift = mlp(2, 8, 2)

    def forward(self, _time, state):
        return self.drift(state)

    f = forward

    def g(self, _time, state):
        return 0.1 * state.cos()


def reversible_sde(field, start, times):
    methods = {"method": "reversible_heun", "adjoint_method": "adjoint_reversible_heun"}
    return torchsde.sdeint_adjoint(field, start, times, dt=0.125, **methods)


@program(
    each={
        "ode": torchdiffeq.odeint,
        "ode_adjoint": torchdiffeq.odeint_adjoint,
        "sde": lambda *problem: torchsde.sdeint(*problem, dt=0.125),
        "sde_adjoint": reversible_sde,
        "sde_adjoint_coarse": lambda *problem: torchsde.sdeint_adjoint(*problem, dt=0.125),
    }
)
def solver(solve):
    encoder, field, times = nn.Linear(2, 2), Dynamics(), torch.tensor([0.0, 0.5])

    def loss():
        x = torch.randn(8, 2)
        return F.mse_loss(solve(field, encoder(x), times)[-1], x.flip(1))

    train([encoder, field], loss, steps=3)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.ScaleKernel(kernel)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


@program(each={"rbf": gpytorch.kernels.RBFKernel, "matern": gpytorch.kernels.MaternKernel})
def exact_process(kernel):
    x = torch.rand(30, 2)
    y = x.sum(1).sin() + 0.1 * torch.randn(30)
    model = Exact(x, y, kernel())
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    train(model, lambda: -evidence(model(x), y))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, posterior))
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

    forward = Exact.forward


@program(
    each={
        "regression": gpytorch.likelihoods.GaussianLikelihood,
        "classification": gpytorch.likelihoods.BernoulliLikelihood,
    }
)
def variational_process(make_likelihood):
    x, likelihood = torch.randn(30, 2), make_likelihood()
    model = Variational(x[:6].clone())
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=30)
    train([model, likelihood], lambda: -bound(model(x), x.sum(1).gt(0).float()))


@program()
def pyro_autoencoder():
    encoder, decoder, x = mlp(4, 8, 4), mlp(2, 8, 4), torch.randn(16, 4)

    def model():
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", distributions.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", distributions.Normal(decoder(z), 1.0).to_event(1), obs=x)

    def guide():
        centre, spread = encoder(x).chunk(2, dim=1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", distributions.Normal(centre, spread.exp()).to_event(1))

    train([encoder, decoder], lambda: pyro.infer.Trace_ELBO().differentiable_loss(model, guide))
