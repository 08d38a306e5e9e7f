"""Options and outputs that the lab's experiments share."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from phantomgrad import _files
from phantomgrad._errors import InputError
from phantomgrad._report import stored, terminal

if TYPE_CHECKING:
    from torch import Tensor, nn

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

optimizer_option = click.option(
    "--optimizer",
    type=click.Choice(["sgd", "adam", "adamw", "rmsprop"], case_sensitive=False),
    default="sgd",
    show_default=True,
    help="The optimizer that trains the network, and so clocks the machine.",
)
lr_option = click.option(
    "--lr",
    type=click.FloatRange(min=0, min_open=True),
    metavar="RATE",
    help="Learning rate.  [default: 0.125 for sgd, else 0.001]",
)
audit_option = click.option("--audit", is_flag=True, help="Audit one step at the end.")


def _usable_device(_: click.Context, __: click.Parameter, name: str) -> str:
    if name != "cpu":
        import torch

        try:
            torch.ones(1, device=name).item()
        except Exception as error:  # Each backend that is absent fails in its own way.
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise click.BadParameter(f"torch cannot compute on {name!r} here: {cause}.") from None
    return name


device_option = click.option(
    "--device",
    metavar="NAME",
    default="cpu",
    show_default=True,
    callback=_usable_device,
    help="Train on this device, such as cuda or cuda:1.",
)


def file_option(name: str, text: str, default: str | None = None) -> Decorator:
    """An option `--NAME FILE` for an output, which reaches the command as `NAME_path`."""
    return click.option(
        f"--{name}",
        f"{name}_path",
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        default=default,
        show_default=default is not None,
        help=text,
    )


json_option = file_option("json", "Write the results as JSON.")


def check_outputs(*outputs: Path | None, inputs: tuple[Path, ...] = ()) -> None:
    """Refuse, before any training, an output that is unwritable or would replace another file."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if path == _files.STANDARD_OUTPUT:
            raise InputError("An experiment prints to standard output itself. Name a file, not -.")
        _files.check_writable(path)
        if path.resolve() in taken and not path.is_char_device():
            raise InputError(f"{path} is already an input or another output. Choose another name.")
        taken.add(path.resolve())


def write_json(path: Path | None, results: Mapping[str, Any]) -> None:
    if path:
        _files.write_atomically(path, json.dumps(results, indent=2) + "\n")


def audit_step(
    loss_fn: "Callable[[], Tensor]", model: "nn.Module | Mapping[str, Tensor]"
) -> dict[str, Any]:
    """Audit one step and print the report. Returns the report's JSON form."""
    from phantomgrad import audit

    report = audit(loss_fn, model)
    terminal.print_report(report, None)
    return stored.to_dict(report)


def audit_pair(
    phantom_loss: "Callable[[], Tensor]",
    baseline_loss: "Callable[[], Tensor]",
    model: "nn.Module",
    baseline_model: "nn.Module | None" = None,
) -> dict[str, Any]:
    """Audit a step without the phantom term and one with it. Returns both reports by JSON key."""
    click.secho("\nThe audit of a step without the auxiliary loss:\n", bold=True)
    baseline = audit_step(baseline_loss, model if baseline_model is None else baseline_model)
    click.secho("\nThe audit of a step with it:\n", bold=True)
    return {"audit": audit_step(phantom_loss, model), "baseline_audit": baseline}


def require_no_wrong_cell(cell_errors: int) -> None:
    """End with exit status 1 if the machine and the plain implementation disagreed."""
    if cell_errors:
        raise click.ClickException(f"The experiment failed: {cell_errors:,} cells were wrong.")
