"""Run a program in a training network's weights, and check each transition in plain Python."""

from dataclasses import dataclass
from typing import Generic, Literal

from phantomgrad.lab._programs.program import Circuit, Config, Interpreter, OutOfRoom
from phantomgrad.lab._training import Training

Ending = Literal["halted", "out of room", "out of steps", "mismatch"]


@dataclass(frozen=True)
class ProgramResult(Generic[Config]):
    ending: Ending
    config: Config
    """The last configuration, as read from the weights."""
    transitions: int
    problem: str = ""
    """Why the program did not halt, as the rest of a sentence."""


def run(
    program: Interpreter[Config], circuit: Circuit[Config], training: Training, max_steps: int
) -> ProgramResult[Config]:
    """Train until the machine in `training`, whose rule is `circuit`, halts or cannot go on."""
    transitions = training.transitions(max_steps)
    config, expected, count = circuit.decode(training.machine.state), program.start, 0
    while config == expected:
        if program.halted(config):
            return ProgramResult("halted", config, count)
        try:
            expected = program.step(expected)
        except OutOfRoom as error:
            return ProgramResult("out of room", config, count, str(error))
        transition = next(transitions, None)
        if transition is None:
            problem = f"it used all {max_steps:,} steps. Raise --max-steps, if it ever halts."
            return ProgramResult("out of steps", config, count, problem)
        config, count = circuit.decode(transition.state), transition.number
    problem = f"the weights hold {config}, and the plain interpreter has {expected}."
    return ProgramResult("mismatch", config, count, problem)
