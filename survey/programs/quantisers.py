"""torchao, vector-quantize-pytorch and snnTorch: steps that are trained through."""

import snntorch
import torch
import torch.nn.functional as F
import torchao.optim
import vector_quantize_pytorch as vq
from kit import mlp, program, train
from snntorch import surrogate
from torch import nn
from torchao.quantization import qat, quantize_

LIBRARIES = ["torchao", "vector-quantize-pytorch", "snntorch"]


def classify(model, optimizer=None):
    def loss():
        return F.cross_entropy(model(torch.randn(8, 32)), torch.randint(16, (8,)))

    train(model, loss, optimizer)


@program("straight-through")
def fake_quantised_weights():
    model, weights = mlp(32, 32, 16), qat.IntxFakeQuantizeConfig(torch.int4, group_size=16)
    quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))
    classify(model)


@program(fault="precision")
def fake_quantised_float8():
    model, weights = mlp(32, 32, 16), qat.Float8FakeQuantizeConfig()
    quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))
    classify(model)


@program()
def adam_in_eight_bits():
    model = mlp(32, 128, 16)
    with torch.compiler.set_stance("force_eager"):
        classify(model, torchao.optim.AdamW8bit(model.parameters()))


def autoencode(quantiser):
    encoder, decoder = nn.Linear(8, 4), nn.Linear(4, 8)

    def loss():
        x = torch.randn(2, 16, 8)
        codes, _, *penalties = quantiser(encoder(x))
        return F.mse_loss(decoder(codes), x) + sum(penalty.sum() for penalty in penalties)

    train([encoder, quantiser, decoder], loss)


@program("straight-through")
def finite_scalar_quantiser():
    autoencode(vq.FSQ([5, 5, 5, 5]))


@program("straight-through")
def lookup_free_quantiser():
    autoencode(vq.LFQ(dim=4, codebook_size=16))


@program("straight-through")
def vector_quantiser():
    autoencode(vq.VectorQuantize(dim=4, codebook_size=8))


@program("straight-through", "detached-target")
def residual_quantiser():
    autoencode(vq.ResidualVQ(dim=4, num_quantizers=3, codebook_size=8))


def spike(make):
    first, last, neuron = nn.Linear(8, 16), nn.Linear(16, 4), make()

    def loss():
        x, potential, votes = 2 * torch.rand(8, 8), neuron.reset_mem(), 0
        for _ in range(5):
            spikes, potential = neuron(first(x), potential)
            votes = votes + last(spikes)
        return F.cross_entropy(votes, torch.randint(4, (8,)))

    train([first, last], loss)


@program("surrogate-gradient", each={"atan": surrogate.atan, "sigmoid": surrogate.fast_sigmoid})
def spiking(slope):
    spike(lambda: snntorch.Leaky(0.9, spike_grad=slope()))


@program("surrogate-gradient", fault="wrong-backward")
def spiking_triangular():
    """As documented, its slope is negative above the threshold, which that of a step never is."""
    spike(lambda: snntorch.Leaky(0.9, spike_grad=surrogate.triangular()))


@program("surrogate-gradient", fault="precision")
def spiking_far_below_the_threshold():
    direct, spiking, fire = nn.Linear(8, 4), nn.Linear(8, 4), surrogate.sigmoid()
    x, thresholds = torch.randn(8, 8), torch.tensor([0, 0, 0, 5])
    train([direct, spiking], lambda: F.mse_loss(direct(x), fire(spiking(x) - thresholds)), steps=1)
