"""The probes as straight-line source text, for compilers that cannot trace Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from phantomgrad.lab._compilers import probes


@dataclass(frozen=True)
class Dialect:
    """How a language spells the four things that the probes need, as format strings."""

    literal: Callable[[float], str]
    load: str
    define: str
    store: str


C = Dialect(lambda value: f"{value.hex()}f", "in[{}]", "float {} = {};", "out[{}] = {};")
TRITON = Dialect(repr, "tl.load(operands + {})", "{} = {}", "tl.store(results + {}, {})")


def statements(dialect: Dialect, constant: float) -> str:
    """An indented function body that computes one lane of `probes.program` in float32."""
    lines: list[str] = []

    @dataclass(frozen=True)
    class Symbol:
        text: str

        @classmethod
        def of(cls, expression: str) -> Self:
            name = f"t{len(lines)}"
            lines.append(dialect.define.format(name, expression))
            return cls(name)

        def __add__(self, other: Self) -> Self:
            return self.of(f"{self.text} + {other.text}")

        def __sub__(self, other: Self) -> Self:
            return self.of(f"{self.text} - {other.text}")

    large = [Symbol(dialect.literal(value)) for value in probes.large_operands(constant)]
    small = [Symbol.of(dialect.load.format(index)) for index in range(probes.INPUTS)]
    results = probes.program(large, small)
    lines += [dialect.store.format(index, result.text) for index, result in enumerate(results)]
    return "".join(f"    {line}\n" for line in lines)
