"""`phantomgrad lab turing`: a Turing machine in the weights of a training network."""

from pathlib import Path
from typing import Any

import click

from phantomgrad._cli.lab_options import check_outputs
from phantomgrad._cli.lab_programs import ProgramOptions, run_options


@click.command("turing")
@click.argument("machine")
@click.option(
    "--tape",
    type=click.IntRange(1, 65_536),
    default=64,
    show_default=True,
    metavar="CELLS",
    help="The tape's length. The head starts in its middle.",
)
@run_options
def command(machine: str, tape: int, **options: Any) -> None:
    """Run a Turing machine in a network's weights.

    MACHINE is in the usual one-line notation, or a file that holds it. Every transition is
    compared with a plain interpreter. This is the four-state busy beaver:

    \b
      phantomgrad lab turing 1RB1LB_1LA0LC_1RZ1LD_1RD0RA --optimizer adamw
    """
    from phantomgrad.lab._programs import turing
    from phantomgrad.lab._programs.circuits import TuringCircuit

    run = ProgramOptions(**options)
    program = turing.Turing(turing.load(machine).table, cells=tape)
    check_outputs(run.json_path, inputs=(Path(machine),))

    def describe(config: turing.TuringConfig) -> tuple[str, dict[str, Any]]:
        cells, state = "".join(map(str, config.tape)), program.state_name(config)
        left, right = cells[: config.head].lstrip("0"), cells[config.head + 1 :].rstrip("0")
        text = f"tape = {left}[{cells[config.head]}]{right}\nstate = {state}\nones = {config.ones}"
        return text, {"ones": config.ones, "state": state, "head": config.head, "tape": cells}

    run.execute(program, TuringCircuit(program), describe)
