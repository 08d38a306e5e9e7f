"""Work out what a straight-line PTX kernel computes, where no GPU can run it.

The kernel's first parameter points to its operands and its second to its results. Anything that
the reader does not know leaves its destination unknown, and storing an unknown is an error.
"""

import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phantomgrad.lab._compilers import probes
from phantomgrad.lab._compilers.settings import BackendResult, UnavailableError

ARCHITECTURE = 90
"""The compute capability to compile for."""

_SEGMENT = 1 << 20  # Parameter n points to the made-up address n * _SEGMENT.
_INSTRUCTION = re.compile(r"(?:@!?%\w+\s+)?([a-z][\w.:]*)\s+([^;]*);")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "cvta": operator.pos,
    "mov": operator.pos,
    "mul": operator.mul,
    "neg": operator.neg,
    "sub": operator.sub,
}
_OTHER_ROUNDING = {"rz", "rm", "rp", "sat"}


def read(text: str, version: str) -> BackendResult:
    """The outcome of the probes, given the PTX of their kernel."""
    lanes = [evaluate(text, lane, probes.OUTPUTS) for lane in probes.small_operands("float32")]
    return BackendResult(f"{version} (sm_{ARCHITECTURE})", lanes, method="read")


def evaluate(text: str, operands: Sequence[float], results: int) -> list[float]:
    """The float32 results that the kernel stores, given its operands."""
    registers: dict[str, Any] = {}
    memory: dict[int, Any] = {4 * index: np.float32(value) for index, value in enumerate(operands)}

    def value(word: str) -> Any:
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", word):
            return np.float32(struct.unpack(">f", bytes.fromhex(word[2:]))[0])
        if re.fullmatch(r"-?(\d+|0x[0-9a-fA-F]+)", word):
            return int(word, 0)
        if parameter := re.fullmatch(r"\w+_param_(\d+)", word):
            return int(parameter[1]) * _SEGMENT
        return registers.get(word)

    def address(word: str) -> Any:
        parts = [value(part.strip()) for part in word.split("+")]
        return None if None in parts else sum(parts)

    for opcode, arguments in _INSTRUCTION.findall(_body(text)):
        name, *modifiers = opcode.split(".")
        target, *sources = (word.strip("[]{} \t\n") for word in arguments.split(","))
        if name in ("bra", "call"):
            raise UnavailableError("the kernel's PTX branches, so it cannot be read")
        if name == "st":
            stored: Any = value(sources[0]) if len(sources) == 1 else None
            # A constant can be stored as the integer that has its bits.
            is_bits = isinstance(stored, int)
            memory[address(target)] = np.uint32(stored).view(np.float32) if is_bits else stored
        elif name == "ld":
            where = address(sources[0])
            registers[target] = where if "param" in modifiers else memory.get(where)
        else:
            values = [value(source) for source in sources]
            known = name in _ARITHMETIC and None not in values
            exact = known and _OTHER_ROUNDING.isdisjoint(modifiers)
            registers[target] = _ARITHMETIC[name](*values) if exact else None

    found = [memory.get(_SEGMENT + 4 * index) for index in range(results)]
    if any(result is None for result in found):
        raise UnavailableError("the kernel's PTX uses instructions that cannot be read")
    return [float(result) for result in found if result is not None]


def _body(text: str) -> str:
    """The kernel's instructions, without comments, directives and labels."""
    lines = (line.split("//")[0].strip() for line in text.partition(".entry")[2].splitlines())
    return "\n".join(line for line in lines if line.endswith(";") and not line.startswith("."))
