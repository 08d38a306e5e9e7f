"""Find weights that the data never reaches: embedding rows, or an expert."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from phantomgrad._errors import InputError
from phantomgrad.lab._dormant.corpus import Corpus
from phantomgrad.lab._dormant.models import TINY_MIXTURE, LanguageModel


@dataclass(frozen=True)
class Host:
    """Some rows and columns of an embedding, or of one expert's matrix in a stack of experts."""

    parameter: str
    rows: tuple[int, ...]
    columns: tuple[int, int]
    """A half-open range."""
    unused: int
    """How many of the embedding's rows, or of the layer's experts, the data never reaches."""
    total: int
    expert: int | None = None
    tied: bool = False
    """Whether the head shares the embedding, and so sends gradient to every row."""

    def view(self, model: nn.Module) -> Tensor:
        """The host's columns, in all rows."""
        weight = model.get_parameter(self.parameter)
        return (weight if self.expert is None else weight[self.expert])[:, slice(*self.columns)]

    def read(self, model: nn.Module) -> Tensor:
        return self.view(model).detach()[list(self.rows)]

    @contextlib.contextmanager
    def counting_uses(self, model: nn.Module) -> Iterator[Tensor]:
        """A running count of the tokens that look up the rows, or are routed to the expert."""
        uses = torch.tensor(0, device=self.view(model).device)
        argument, wanted = (0, self.rows) if self.expert is None else (1, (self.expert,))

        def count(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            uses.add_(torch.isin(args[argument], uses.new_tensor(wanted)).sum())

        owner = model.get_submodule(self.parameter.rpartition(".")[0])
        with owner.register_forward_pre_hook(count):
            yield uses


def find_rows(model: LanguageModel, corpus: Corpus, shape: tuple[int, int]) -> Host:
    """Rows that no token of the text looks up, as close together as they come."""
    height, width = shape
    weight = model.get_input_embeddings().weight
    unused = (corpus.ids.bincount(minlength=len(weight)) == 0).nonzero().flatten()
    if len(unused) < height or weight.shape[1] < width:
        raise InputError(
            f"The machine needs {height} unused embedding rows of {width} columns, and the text "
            f"leaves {len(unused)} of {weight.shape[1]}. Use a shorter text or a larger model."
        )
    runs = unused.unfold(0, height, 1)
    column = _quietest_columns(model, corpus.held_out, width)
    return Host(
        parameter=next(name for name, other in model.named_parameters() if other is weight),
        rows=tuple(runs[(runs[:, -1] - runs[:, 0]).argmin()].tolist()),
        columns=(column, column + width),
        unused=len(unused),
        total=len(weight),
        tied=model.get_output_embeddings().weight is weight,
    )


def _quietest_columns(model: LanguageModel, batch: Tensor, width: int) -> int:
    """Where the `width` features start that matter least to a tied head.

    A tied row is also its token's logit. GPT-2 keeps all logits far below 0 by a few huge
    features, so a row that lost those would win every softmax.
    """
    with torch.no_grad():
        features = model.eval().base_model(batch).last_hidden_state
    return int(features.abs().mean((0, 1)).unfold(0, width, 1).sum(1).argmin())


def find_expert(model: LanguageModel, batches: Iterable[Tensor], shape: tuple[int, int]) -> Host:
    """The expert that comes least close to being chosen for any token of `batches`."""
    height, width = shape
    stacks = [
        (name, weight)
        for name, weight in model.named_parameters()
        if name.endswith(".experts.gate_up_proj")
    ]
    if not stacks or stacks[0][1].shape[1] < height or stacks[0][1].shape[2] < width:
        raise InputError(
            f"{type(model).__name__} has no experts of at least {height} by {width} weights. "
            f"Use a mixture of experts laid out as Mixtral is, such as '{TINY_MIXTURE}'."
        )
    best_ranks = torch.stack([_best_ranks(model, batch) for batch in batches]).amin(0)
    layer, expert = map(int, torch.unravel_index(best_ranks.argmax(), best_ranks.shape))
    unused = int((best_ranks[layer] >= model.config.num_experts_per_tok).sum())
    if not unused:
        raise InputError(
            "The router uses every expert on this text, so none is dormant. "
            "Try another text, model or seed."
        )
    name, stack = stacks[layer]
    return Host(name, tuple(range(height)), (0, width), unused, len(stack), expert=expert)


def _best_ranks(model: LanguageModel, batch: Tensor) -> Tensor:
    """For each layer and expert, the highest place, from 0, that any token gives it."""
    with torch.no_grad():
        scores = torch.stack(model.eval()(batch, output_router_logits=True).router_logits)
    return scores.argsort(-1, descending=True).argsort(-1).amin(1)
