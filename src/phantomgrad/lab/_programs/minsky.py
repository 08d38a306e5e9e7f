"""Minsky's counter machines: a text format and a plain interpreter.

a = 2                       # a counter and its first value
b = 3
loop: dec a else done       # if a is 0 go to done, otherwise subtract 1
      inc b goto loop       # without goto, the next line follows
done: halt
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from phantomgrad._errors import InputError
from phantomgrad.lab._programs.program import OutOfRoom
from phantomgrad.lab._programs.source import Token, is_file, read, tokenize

MAX_INSTRUCTIONS = 10_000
MAX_COUNTERS = 256

_EXAMPLES = Path(__file__).with_name("examples")
_TOKEN = re.compile(r"\w+|\S")
_NAME = re.compile(r"[^\W\d]\w{0,63}")
_NUMBER = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class Instruction:
    """Add `delta` to a counter and go to `then`; go to `if_zero` if that would pass below 0."""

    counter: int
    delta: Literal[1, -1]
    then: int
    if_zero: int


@dataclass(frozen=True)
class CounterConfig:
    """The next instruction, and the counters. One past the last instruction means halted."""

    at: int
    counters: tuple[int, ...]


@dataclass(frozen=True)
class Minsky:
    """A counter machine whose counters have `bits` bits each."""

    names: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    start: CounterConfig
    bits: int = 62

    def with_inputs(self, values: Mapping[str, int], bits: int) -> "Minsky":
        """This program with other first values, and counters of the given width."""
        counters = dict(zip(self.names, self.start.counters, strict=True))
        for name, value in values.items():
            if name.lower() not in counters:
                raise InputError(
                    f"The program has no counter {name!r}. It has {', '.join(self.names)}."
                )
            counters[name.lower()] = value
        for name, value in counters.items():
            if not 0 <= value < 2**bits:
                raise InputError(
                    f"Counter {name} starts at {value}, and {bits} bits hold 0 to {2**bits - 1}. "
                    "Start it lower, or raise --bits."
                )
        return replace(self, start=replace(self.start, counters=(*counters.values(),)), bits=bits)

    def halted(self, config: CounterConfig) -> bool:
        return config.at == len(self.instructions)

    def step(self, config: CounterConfig) -> CounterConfig:
        instruction = self.instructions[config.at]
        value = config.counters[instruction.counter] + instruction.delta
        if value < 0:
            return CounterConfig(instruction.if_zero, config.counters)
        if value == 2**self.bits:
            raise OutOfRoom(
                f"counter {self.names[instruction.counter]} would pass {value - 1}, "
                f"the most that {self.bits} bits hold. Raise --bits."
            )
        counters = list(config.counters)
        counters[instruction.counter] = value
        return CounterConfig(instruction.then, tuple(counters))


@dataclass(frozen=True)
class _SourceInstruction:
    """An instruction as written, before its names are looked up. `halt` has no counter."""

    delta: Literal[1, -1] = 1
    counter: Token | None = None
    goto: Token | None = None
    if_zero: Token | None = None


class _Line:
    """A cursor over the tokens of one line."""

    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = [tokens[-1].end(), *reversed(tokens)]

    @property
    def next(self) -> Token:
        return self._tokens[-1]

    def second_is(self, text: str) -> bool:
        return len(self._tokens) > 1 and self._tokens[-2].text == text

    def skip(self, word: str) -> bool:
        found = self.next.text.lower() == word
        if found:
            self._tokens.pop()
        return found

    def take(self, pattern: re.Pattern[str], wanted: str) -> Token:
        if not pattern.fullmatch(self.next.text):
            raise self.expected(wanted)
        return self._tokens.pop()

    def expected(self, wanted: str) -> InputError:
        return self.next.error(f"expected {wanted}, and found {self.next}.")


def load(name: str) -> Minsky:
    """The program in the file `name` or, if there is no such file, the example of that name."""
    if is_file(name):
        return parse(read(name), name)
    examples = {path.stem: path for path in sorted(_EXAMPLES.glob("*.minsky"))}
    example = examples.get(name.lower().removesuffix(".minsky"))
    if example is None:
        raise InputError(f"{name!r} is neither a file nor an example ({', '.join(examples)}).")
    return parse(read(example), name)


def parse(text: str, origin: str = "the program") -> Minsky:
    """Read a counter machine. An error names its line and column in `origin`."""
    counters: dict[str, int] = {}
    labels: dict[str, int] = {}
    statements: list[_SourceInstruction] = []
    for tokens in tokenize(text, origin, _TOKEN):
        line = _Line(tokens)
        if line.second_is("="):
            name = line.take(_NAME, "a counter's name")
            line.skip("=")
            value = line.take(_NUMBER, "a whole number from 0 up, of at most 18 digits")
            _define(counters, name, int(value.text), "counter")
        else:
            if line.second_is(":"):
                _define(labels, line.take(_NAME, "a label"), len(statements), "label")
                line.skip(":")
            if line.next.text:
                statements.append(_statement(line))
        if line.next.text:
            raise line.expected("the end of the line")
        if len(statements) > MAX_INSTRUCTIONS or len(counters) > MAX_COUNTERS:
            raise tokens[0].error(
                f"a program has at most {MAX_INSTRUCTIONS:,} instructions "
                f"and {MAX_COUNTERS} counters."
            )
    if not any(statement.counter for statement in statements):
        raise InputError(f"{origin} has no inc or dec instruction, so there is nothing to run.")
    return _link(statements, counters, labels)


def _statement(line: _Line) -> _SourceInstruction:
    if line.skip("halt"):
        return _SourceInstruction()
    increments = line.skip("inc")
    if not increments and not line.skip("dec"):
        raise line.expected("inc, dec, halt, 'LABEL:' or 'COUNTER = NUMBER'")
    counter = line.take(_NAME, "a counter's name")
    goto = line.take(_NAME, "a label") if line.skip("goto") else None
    if increments:
        return _SourceInstruction(1, counter, goto)
    if not line.skip("else"):
        raise line.expected("'else LABEL', the place to go when the counter is 0")
    return _SourceInstruction(-1, counter, goto, line.take(_NAME, "a label"))


def _link(
    statements: list[_SourceInstruction], counters: dict[str, int], labels: dict[str, int]
) -> Minsky:
    # Every halt shares one address, past the last instruction, so halting takes no transition.
    working = [index for index, statement in enumerate(statements) if statement.counter]
    addresses = {index: address for address, index in enumerate(working)}
    positions = {name: position for position, name in enumerate(counters)}

    def address(label: Token | None, otherwise: int) -> int:
        index = _look_up(labels, label, "label", "{}:") if label else otherwise
        return addresses.get(index, len(working))

    instructions = tuple(
        Instruction(
            counter=_look_up(positions, statement.counter, "counter", "{} = 0"),
            delta=statement.delta,
            then=address(statement.goto, index + 1),
            if_zero=address(statement.if_zero, index + 1),
        )
        for index, statement in enumerate(statements)
        if statement.counter
    )
    return Minsky(
        tuple(counters), instructions, CounterConfig(address(None, 0), (*counters.values(),))
    )


def _define(table: dict[str, int], name: Token, value: int, kind: str) -> None:
    if name.text.lower() in table:
        raise name.error(f"{kind} {name} is defined twice.")
    table[name.text.lower()] = value


def _look_up(table: dict[str, int], name: Token, kind: str, definition: str) -> int:
    if name.text.lower() not in table:
        raise name.error(
            f"there is no {kind} {name}. Check the spelling, "
            f"or define it with '{definition.format(name.text)}'."
        )
    return table[name.text.lower()]
