"""What the lab needs to know of a program to run it in weights, and to check it."""

from typing import Protocol, TypeVar

from torch import Tensor

Config = TypeVar("Config")


class OutOfRoom(Exception):
    """The next transition does not fit in the machine. The message says what ran out."""


class Interpreter(Protocol[Config]):
    """A program run in plain Python, on configurations that are plain data."""

    @property
    def start(self) -> Config: ...

    def halted(self, config: Config) -> bool: ...

    def step(self, config: Config) -> Config:
        """The next configuration. Raises `OutOfRoom` if it does not fit."""


class Circuit(Protocol[Config]):
    """The same program as a function on a vector of bits.

    Bits, because a weight crosses one level in a few steps however large the number that it
    helps to store. A circuit shares no logic with the interpreter that it is compared with.
    """

    def encode(self, config: Config) -> Tensor: ...

    def decode(self, state: Tensor) -> Config: ...

    def __call__(self, state: Tensor) -> Tensor:
        """The next state. Any integers are accepted, and a halted machine stays as it is."""
