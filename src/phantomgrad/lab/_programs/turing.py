"""Turing machines in the usual one-line notation, and a plain interpreter.

`1RB1LB_1LA1RZ` lists states A, B, ... between underscores. A state has one action for each
symbol that it can read: the symbol to write, L or R, and the next state.
"""

import re
import string
from dataclasses import dataclass

from phantomgrad._errors import InputError
from phantomgrad.lab._programs.program import OutOfRoom
from phantomgrad.lab._programs.source import Token, is_file, read, tokenize

MAX_STATES = 25
MAX_SYMBOLS = 10

_TOKEN = re.compile(r"\S")
_PATH = re.compile(r"^[^#]*[./\\]")
_UNDEFINED = "---"


@dataclass(frozen=True)
class Action:
    """What to do on reading one symbol in one state. One past the last state means halt."""

    write: int
    move: int
    state: int


@dataclass(frozen=True)
class TuringConfig:
    state: int
    head: int
    tape: tuple[int, ...]

    @property
    def ones(self) -> int:
        """The busy beaver's score: how many cells are not blank."""
        return len(self.tape) - self.tape.count(0)


@dataclass(frozen=True)
class Turing:
    """A machine that starts in state A, in the middle of `cells` blank cells."""

    table: tuple[tuple[Action, ...], ...]
    cells: int = 64

    @property
    def start(self) -> TuringConfig:
        return TuringConfig(0, self.cells // 2, (0,) * self.cells)

    def halted(self, config: TuringConfig) -> bool:
        return config.state == len(self.table)

    def step(self, config: TuringConfig) -> TuringConfig:
        head, tape = config.head, config.tape
        action = self.table[config.state][tape[head]]
        if not 0 <= head + action.move < self.cells:
            side = "left" if action.move < 0 else "right"
            raise OutOfRoom(
                f"the head would leave the tape of {self.cells} cells on the {side}. Raise --tape."
            )
        written = (*tape[:head], action.write, *tape[head + 1 :])
        return TuringConfig(action.state, head + action.move, written)

    def state_name(self, config: TuringConfig) -> str:
        return "Z" if self.halted(config) else string.ascii_uppercase[config.state]


def load(argument: str) -> Turing:
    """The machine in the file `argument`, or the one that `argument` spells out."""
    if is_file(argument) or _PATH.search(argument):
        return parse(read(argument), argument)
    return parse(argument)


def parse(text: str, origin: str = "the machine") -> Turing:
    """Read a machine. An error names its line and column in `origin`."""
    rows = _rows(tokenize(text, origin, _TOKEN))
    if not rows:
        raise InputError(f"{origin} is empty. A machine looks like 1RB1LB_1LA1RZ.")
    if len(rows) > MAX_STATES:
        raise rows[MAX_STATES][0].error(f"a machine has at most {MAX_STATES} states, A to Y.")
    symbols = max(-(-len(rows[0]) // 3), 2)
    if symbols > MAX_SYMBOLS:
        raise rows[0][3 * MAX_SYMBOLS].error(
            f"a machine has at most {MAX_SYMBOLS} symbols. Put '_' between its states."
        )
    return Turing(tuple(_state(row, symbols, len(rows)) for row in rows))


def _rows(lines: list[list[Token]]) -> list[list[Token]]:
    """The characters of each state. An underscore or the end of a line closes a state."""
    rows: list[list[Token]] = []
    for line in lines:
        rows.append([])
        for token in line:
            if token.text != "_":
                rows[-1].append(token)
            elif rows[-1]:
                rows.append([])
            else:
                raise token.error(f"expected a state's actions, such as 1RB1LB, and found {token}.")
    return [row for row in rows if row]


def _state(row: list[Token], symbols: int, states: int) -> tuple[Action, ...]:
    padded = row + [row[-1].end()] * (3 * symbols - len(row))
    actions = tuple(_action(padded[3 * i : 3 * i + 3], symbols, states) for i in range(symbols))
    if len(row) > 3 * symbols:
        extra = row[3 * symbols]
        raise extra.error(f"expected '_' after {symbols} actions, and found {extra}.")
    return actions


def _action(tokens: list[Token], symbols: int, states: int) -> Action:
    if "".join(token.text for token in tokens) == _UNDEFINED:
        # The busy beaver convention: reaching an undefined action counts as 1RZ.
        return Action(write=1, move=1, state=states)
    digits = {str(symbol): symbol for symbol in range(symbols)}
    letters = {letter: state for state, letter in enumerate(string.ascii_uppercase[:states])}
    write, move, state = tokens
    return Action(
        write=_choose(write, digits, f"a symbol to write, 0 to {symbols - 1}"),
        move=_choose(move, {"L": -1, "R": 1}, "a move, L or R"),
        state=_choose(
            state,
            {"Z": states, "H": states} | letters,
            f"a state, {', '.join(letters)}, or Z to halt",
        ),
    )


def _choose(token: Token, choices: dict[str, int], wanted: str) -> int:
    if token.text.upper() not in choices:
        found = token if token.text else "the end of the state"
        raise token.error(f"expected {wanted}, and found {found}.")
    return choices[token.text.upper()]
