"""`phantomgrad lab minsky`: a counter machine in the weights of a training network."""

import re
from pathlib import Path
from typing import Any

import click

from phantomgrad._cli.lab_options import check_outputs
from phantomgrad._cli.lab_programs import ProgramOptions, run_options
from phantomgrad._errors import InputError


@click.command("minsky")
@click.argument("program")
@click.argument("inputs", nargs=-1, metavar="[COUNTER=VALUE]...")
@click.option(
    "--bits",
    type=click.IntRange(1, 62),
    default=16,
    show_default=True,
    metavar="N",
    help="The width of each counter.",
)
@run_options
def command(program: str, inputs: tuple[str, ...], bits: int, **options: Any) -> None:
    """Run a counter machine in a network's weights.

    PROGRAM is a file, or an example: add, multiply or collatz. Every transition is compared with
    a plain interpreter.

    \b
      phantomgrad lab minsky multiply a=6 b=7 --optimizer adamw

    \b
    A program looks like this:
      a = 2
      b = 3
      loop: dec a else done
            inc b goto loop
      done: halt
    """
    from phantomgrad.lab._programs import minsky
    from phantomgrad.lab._programs.circuits import MinskyCircuit

    run = ProgramOptions(**options)
    machine = minsky.load(program).with_inputs(dict(map(_input, inputs)), bits)
    check_outputs(run.json_path, inputs=(Path(program),))

    def describe(config: minsky.CounterConfig) -> tuple[str, dict[str, Any]]:
        counters = dict(zip(machine.names, config.counters, strict=True))
        text = "\n".join(f"{name} = {value}" for name, value in counters.items())
        return text, {"counters": counters}

    run.execute(machine, MinskyCircuit(machine), describe)


def _input(argument: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w+)=([0-9]{1,19})", argument)
    if not match:
        raise InputError(
            f"Cannot read the input {argument!r}. Write a counter's name, '=' and a whole number "
            "from 0 up, with no spaces: a=6."
        )
    return match[1], int(match[2])
