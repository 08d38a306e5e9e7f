"""timm, kornia and diffusers."""

import sys
from unittest.mock import MagicMock

import diffusers
import kornia
import torch
import torch.nn.functional as F
from kit import mlp, program, train
from torch import nn

# torchvision does not load beside a CPU build of torch. timm imports it for data sets, transforms
# and one norm layer, none of which runs here.
for part in ["transforms", "transforms.functional", "datasets", "ops", "ops.misc"]:
    sys.modules[f"torchvision.{part}"] = MagicMock(
        FrozenBatchNorm2d=type("Unused", (nn.Module,), {})
    )
sys.modules["torchvision"] = MagicMock(__spec__=MagicMock())
import timm.loss  # noqa: E402
import timm.optim  # noqa: E402
from timm.layers import activations_me  # noqa: E402

del sys.modules["torchvision"]

LIBRARIES = ["timm", "kornia", "diffusers"]


def classify(model, *shape, criterion=F.cross_entropy, optimizer=None):
    def loss():
        return criterion(model(torch.randn(4, *shape)), torch.randint(5, (4,)))

    train(model, loss, optimizer)


@program()
def timm_activations():
    names = ("SwishMe", "MishMe", "HardSigmoidMe", "HardSwishMe", "HardMishMe")
    pairs = [(nn.Linear(5, 5), getattr(activations_me, name)()) for name in names]
    classify(nn.Sequential(*[layer for pair in pairs for layer in pair]), 5)


@program(each={name: name for name in ("test_vit", "test_convnext", "test_nfnet")})
def timm_model(name):
    classify(timm.create_model(name, num_classes=5, drop_path_rate=0.1), 3, 160, 160)


@program(each={name: name for name in ("lamb", "lion", "adan", "madgrad", "lookahead_adamw")})
def timm_optimizer(name):
    model = mlp(8, 16, 5)
    classify(model, 8, optimizer=timm.optim.create_optimizer_v2(model, name, lr=1e-2))


@program("detached-normaliser")
def timm_asymmetric_loss():
    """Its focal weight is computed with autograd off."""
    model, criterion = mlp(8, 16, 5), timm.loss.AsymmetricLossMultiLabel()
    criterion.disable_torch_grad_focal_loss = True
    train(model, lambda: criterion(model(torch.randn(8, 8)), torch.rand(8, 5).round()))


@program(
    each={
        "focal": kornia.losses.FocalLoss(0.5, reduction="mean"),
        "dice": kornia.losses.DiceLoss(),
        "lovasz": kornia.losses.LovaszSoftmaxLoss(),
    }
)
def kornia_segmentation(criterion):
    model = nn.Conv2d(3, 4, 3, padding=1)
    train(model, lambda: criterion(model(torch.randn(2, 3, 8, 8)), torch.randint(4, (2, 8, 8))))


@program()
def kornia_registration():
    pose, image = mlp(4, 8, 1), torch.rand(2, 3, 16, 16)

    def loss():
        moved = kornia.geometry.rotate(image, 20 * pose(torch.randn(2, 4))[:, 0])
        blurred = kornia.filters.gaussian_blur2d(moved, (3, 3), (1.0, 1.0))
        return kornia.losses.ssim_loss(blurred, image, 5)

    train(pose, loss)


@program()
def kornia_colours():
    model = nn.Conv2d(3, 3, 1)

    def loss():
        image = torch.rand(2, 3, 8, 8)
        guess = model(image).sigmoid()
        spaces = (kornia.color.rgb_to_hsv, kornia.color.rgb_to_lab)
        return sum(F.mse_loss(convert(guess), convert(image)) for convert in spaces)

    train(model, loss)


BLOCKS = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}


@program()
def diffusers_unet():
    kinds = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    unet, scheduler = diffusers.UNet2DModel(**BLOCKS, **kinds), diffusers.DDPMScheduler()

    def loss():
        (image, noise), times = torch.randn(2, 2, 3, 8, 8), torch.randint(1000, (2,))
        return F.mse_loss(unet(scheduler.add_noise(image, noise, times), times).sample, noise)

    train(unet, loss)


@program()
def diffusers_vae():
    vae = diffusers.AutoencoderKL(**BLOCKS)

    def loss():
        image = torch.randn(2, 3, 8, 8)
        posterior = vae.encode(image).latent_dist
        return (
            F.mse_loss(vae.decode(posterior.sample()).sample, image) + posterior.kl().mean() / 100
        )

    train(vae, loss)


@program("straight-through", "detached-target")
def diffusers_vq():
    model = diffusers.VQModel(**BLOCKS, num_vq_embeddings=8)

    def loss():
        image = torch.randn(2, 3, 8, 8)
        out = model(image)
        return F.mse_loss(out.sample, image) + out.commit_loss

    train(model, loss)
