"""Libraries that own the loop: Stable-Baselines3, Opacus, Lightning and Accelerate."""

import accelerate
import lightning
import opacus
import stable_baselines3 as sb3
import torch
import torch.nn.functional as F
from kit import mlp, program
from torch.utils.data import DataLoader, TensorDataset

LIBRARIES = ["stable-baselines3", "opacus", "lightning", "accelerate"]
SMALL = {"policy_kwargs": {"net_arch": [16]}, "seed": 0, "device": "cpu"}


def batches():
    return DataLoader(TensorDataset(torch.randn(128, 8), torch.randint(3, (128,))), batch_size=16)


@program()
def ppo():
    sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, **SMALL).learn(64)


@program()
def a2c():
    sb3.A2C("MlpPolicy", "CartPole-v1", **SMALL).learn(40)


@program()
def dqn():
    sb3.DQN("MlpPolicy", "CartPole-v1", learning_starts=16, buffer_size=64, **SMALL).learn(48)


@program()
def td3():
    sb3.TD3("MlpPolicy", "Pendulum-v1", learning_starts=16, batch_size=16, **SMALL).learn(24)


@program()
def sac():
    sb3.SAC("MlpPolicy", "Pendulum-v1", learning_starts=16, batch_size=16, **SMALL).learn(24)


@program("per-sample-clipping")
def private_sgd():
    model = mlp(8, 16, 3)
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=batches(),
        noise_multiplier=1.0,
        max_grad_norm=0.5,
    )
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp(8, 16, 3)

    def training_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@program()
def lightning_mixed_precision():
    loop = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(**loop, precision="bf16-mixed", logger=False, accelerator="cpu")
    trainer.fit(Classifier(), batches())


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic, self.automatic_optimization = mlp(4, 16, 8), mlp(8, 16, 1), False

    def training_step(self, batch):
        for sign, optimizer in zip((-1, 1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                fake, real = self.critic(self.maker(torch.randn(16, 4))), self.critic(batch[0])
                self.manual_backward(F.softplus(sign * (fake - real)).mean())
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(model.parameters()) for model in (self.maker, self.critic)]


@program()
def lightning_gan():
    lightning.Trainer(max_epochs=1, logger=False, accelerator="cpu").fit(Adversaries(), batches())


@program()
def accelerate_accumulation():
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), mlp(8, 16, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches())
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
