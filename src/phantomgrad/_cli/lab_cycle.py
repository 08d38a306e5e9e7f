"""`phantomgrad lab cycle`."""

from dataclasses import asdict
from pathlib import Path

import click

from phantomgrad._cli import lab_options as options


@click.command("cycle")
@click.option(
    "--steps",
    type=click.IntRange(1, 10_000),
    metavar="N",
    default=4,
    show_default=True,
    help="Steps of SGD.",
)
@options.audit_option
@options.json_option
def command(steps: int, audit: bool, json_path: Path | None) -> None:
    """Two weights go round a square at a loss of zero.

    The rule is F(x, y) = (-y, x), and the optimizer is SGD with a learning rate of 1.
    """
    options.check_outputs(json_path)

    import torch

    from phantomgrad.lab import _cycle

    def pair(values: list[float]) -> str:
        return f"[{', '.join(f'{value:z2g}' for value in values)}]"

    theta = torch.tensor([1.0, 0.0], requires_grad=True)
    rows = list(_cycle.run(theta, steps))
    click.echo("step   weights      loss  gradient")
    for row in rows:
        click.echo(f"{row.step:4}  {pair(row.weights)}  {row.loss:.6f}  {pair(row.gradient)}")
    results = {
        "steps": steps,
        "rows": [asdict(row) for row in rows],
        "largest_aux_loss": max(abs(row.loss) for row in rows),
    }
    if audit:
        results["audit"] = options.audit_step(lambda: _cycle.cycle_loss(theta), {"theta": theta})
    options.write_json(json_path, results)
