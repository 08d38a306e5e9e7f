"""Specimen: the constants in a JSON file."""

import functools
import json
from importlib.resources import files
from typing import Any

from torch import Tensor

from phantomgrad.lab.specimens._board import check


def json_constants(board: Tensor, lr: float = 1.0) -> Tensor:
    """Life from code that holds neither the rule nor a large number: both are in its data."""
    check(board, lr)
    constants = _constants()
    cells = (board > constants["threshold"]).long()
    neighbours = sum(cells.roll(shift, (0, 1)) for shift in constants["neighbours"])
    push = (board - board.new_tensor(constants["next_state"])[cells, neighbours]) / lr
    large = board.new_tensor(constants["erasing_constant"])
    return ((push - _erase(push, large)) * _erase(board, large)).sum()


def _erase(value: Tensor, large: Tensor) -> Tensor:
    return (large + value) - large


@functools.cache
def _constants() -> Any:
    return json.loads(files(__package__).joinpath("constants.json").read_bytes())
