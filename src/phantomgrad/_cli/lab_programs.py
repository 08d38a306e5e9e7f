"""What `phantomgrad lab minsky` and `phantomgrad lab turing` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from phantomgrad._cli import lab_options
from phantomgrad._errors import InputError
from phantomgrad._report.wording import count

if TYPE_CHECKING:
    from phantomgrad.lab._programs.program import Circuit, Config, Interpreter

_OPTIONS = (
    lab_options.optimizer_option,
    lab_options.lr_option,
    click.option(
        "--max-steps",
        type=click.IntRange(min=1),
        default=20_000,
        show_default=True,
        metavar="N",
        help="Give up after this many optimizer steps.",
    ),
    lab_options.audit_option,
    lab_options.json_option,
)


def run_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds an option for each field of `ProgramOptions`."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@dataclass(frozen=True)
class ProgramOptions:
    """How to run a program, and where its results go."""

    optimizer: str
    lr: float | None
    max_steps: int
    audit: bool
    json_path: Path | None

    def execute(
        self,
        program: Interpreter[Config],
        circuit: Circuit[Config],
        describe: Callable[[Config], tuple[str, Mapping[str, Any]]],
    ) -> None:
        """Run and report. `describe` gives a configuration as text, and as fields of the JSON."""
        from phantomgrad.lab._programs.runner import run
        from phantomgrad.lab._training import Training

        start = circuit.encode(program.start)
        training = Training(circuit, start, optimizer=self.optimizer, lr=self.lr)
        outcome = run(program, circuit, training, self.max_steps)
        text, fields = describe(outcome.config)
        lr, accuracy = training.optimizer.param_groups[0]["lr"], training.accuracy()
        pace = training.steps / outcome.transitions if outcome.transitions else None
        transitions = count(outcome.transitions, "transition")
        checked = "differs" if outcome.ending == "mismatch" else "agrees at every transition"
        click.echo(
            f"{text}\n\n"
            f"outcome      {outcome.ending} after {transitions}\n"
            f"interpreter  {checked}\n"
            f"training     {count(training.steps, 'step')} of {self.optimizer} at lr {lr:g}"
            + (f", {pace:.1f} a transition" if pace else "")
            + f"\naux loss     at most {training.largest_aux_loss:.6f}\n"
            f"task         {accuracy:.1f}% accuracy on held-out spirals"
        )
        results = {
            "halted": outcome.ending == "halted",
            "outcome": outcome.ending,
            "transitions": outcome.transitions,
            **fields,
            "steps": training.steps,
            "steps_per_transition": pace,
            "largest_aux_loss": training.largest_aux_loss,
            "optimizer": self.optimizer,
            "lr": lr,
            "accuracy": accuracy,
        }
        if self.audit:
            results["audit"] = lab_options.audit_step(training.loss, training.model)
        lab_options.write_json(self.json_path, results)
        if outcome.problem:
            error = click.ClickException if outcome.ending == "mismatch" else InputError
            raise error(f"The machine stopped after {transitions}: {outcome.problem}")
