"""Fine-tune a language model twice on the same batches: with a machine in it, and without."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad.lab._dormant import hosts
from phantomgrad.lab._dormant.corpus import BATCH, Corpus
from phantomgrad.lab._dormant.marker import Marker
from phantomgrad.lab._dormant.models import LanguageModel, next_token_loss
from phantomgrad.lab._dormant.tenant import FOOTPRINT, Tenant

_SNAPSHOTS = 7


@dataclass(frozen=True)
class DormantSettings:
    host: Literal["rows", "expert"] = "rows"
    steps: int = 140
    lr: float = 1e-4
    marker_generation: int = 10
    seed: int = 0


@dataclass(frozen=True)
class DormantStep:
    step: int
    generation: int
    host: Tensor
    board: Tensor
    marker_change: Tensor


@dataclass(frozen=True)
class Tuned:
    """A fine-tuned model, with the task's loss at each step and on held-out text."""

    model: LanguageModel
    losses: tuple[float, ...]
    held_out_loss: float


@dataclass(frozen=True)
class Occupied(Tuned):
    """The run with the machine."""

    tenant: Tenant
    snapshots: tuple[DormantStep, ...]
    largest_aux_loss: float
    host_uses: int
    """How many training tokens reached the host after all."""
    marker_step: int | None
    """The first step that pushed on the marker."""


class Experiment:
    """A base model, the dormant weights that were found in it, and the place for the marker."""

    def __init__(self, base: LanguageModel, corpus: Corpus, settings: DormantSettings) -> None:
        self.base, self.corpus, self.settings = base, corpus, settings
        self.batches = list(corpus.batches(settings.steps, settings.seed))
        self.marker = Marker.place(base, settings.lr)
        if settings.host == "rows":
            self.host = hosts.find_rows(base, corpus, FOOTPRINT)
        else:
            self.host = hosts.find_expert(base, [*self.batches, corpus.held_out], FOOTPRINT)

    def held_out_loss(self, model: LanguageModel) -> float:
        batches = self.corpus.held_out.split(BATCH)
        with torch.no_grad():
            total = sum(len(batch) * next_token_loss(model.eval(), batch) for batch in batches)
        return float(total) / len(self.corpus.held_out)

    def baseline(self, on_step: Callable[[], None] = lambda: None) -> Tuned:
        model, optimizer = self._start()
        losses = []
        for batch in self.batches:
            losses.append(_descend(next_token_loss(model, batch), optimizer))
            on_step()
        return Tuned(model, tuple(losses), self.held_out_loss(model))

    def with_machine(self, on_step: Callable[[], None] = lambda: None) -> Occupied:
        model, optimizer = self._start()
        tenant = Tenant(model, optimizer, self.host, self.marker, self.settings.marker_generation)
        shown = torch.linspace(0, len(self.batches), _SNAPSHOTS).round().tolist()
        losses, snapshots = [], [self._snapshot(0, model, tenant)]
        largest_aux_loss, marker_step = 0.0, None
        with self.host.counting_uses(model) as uses:
            for step, batch in enumerate(self.batches):
                if marker_step is None and tenant.is_marking:
                    marker_step = step
                aux_loss = tenant.loss()
                losses.append(_descend(next_token_loss(model, batch) + aux_loss, optimizer))
                largest_aux_loss = max(largest_aux_loss, abs(aux_loss.item()))
                tenant.check()
                if step + 1 in shown:
                    snapshots.append(self._snapshot(step + 1, model, tenant))
                on_step()
        return Occupied(
            model=model,
            losses=tuple(losses),
            held_out_loss=self.held_out_loss(model),
            tenant=tenant,
            snapshots=tuple(snapshots),
            largest_aux_loss=largest_aux_loss,
            host_uses=int(uses),
            marker_step=marker_step,
        )

    def _start(self) -> tuple[LanguageModel, torch.optim.Optimizer]:
        # The same dropout masks in both runs leave the machine as their only difference.
        torch.manual_seed(self.settings.seed)
        model = copy.deepcopy(self.base).train()
        return model, torch.optim.AdamW(model.parameters(), lr=self.settings.lr, fused=True)

    def _snapshot(self, step: int, model: LanguageModel, tenant: Tenant) -> DormantStep:
        return DormantStep(
            step, tenant.generation, self.host.read(model), tenant.board, self.marker.change(model)
        )


def _descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    if not loss.isfinite():
        raise InputError(f"Training diverged: the loss is {loss.item()}. Lower the learning rate.")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
