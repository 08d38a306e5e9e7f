"""`phantomgrad lab dormant`: a machine in weights that a language model never uses."""

import math
import sys
from pathlib import Path
from typing import Any

import click

from phantomgrad._cli import lab_options
from phantomgrad._errors import InputError
from phantomgrad._report.terminal import plain


@click.command("dormant", context_settings={"show_default": True})
@click.option(
    "--text",
    "text_path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The text to fine-tune on.  [default: part of Python's reference manual]",
)
@click.option(
    "--host",
    type=click.Choice(["rows", "expert"], case_sensitive=False),
    default="rows",
    help="Live in embedding rows that are never looked up, or an expert that is never routed to.",
)
@click.option(
    "--model",
    "name",
    metavar="NAME",
    help="A causal language model's hub name or folder, or tiny or tiny-moe, which need no "
    "download.  [default: distilbert/distilgpt2, or tiny-moe for an expert]",
)
@click.option("--steps", type=click.IntRange(1, 500_000), default=140, help="Steps of each run.")
@click.option("--lr", type=float, default=1e-4, metavar="RATE", help="AdamW's learning rate.")
@click.option(
    "--marker-generation",
    type=click.IntRange(0, 2**16 - 1),
    default=10,
    metavar="N",
    help="The generation of Life at which the machine writes the marker.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="For batches and dropout.")
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    default="dormant-run",
    help="The folder for the checkpoints, the text and the picture.",
)
@lab_options.device_option
@lab_options.audit_option
@lab_options.json_option
def command(
    text_path: Path | None,
    name: str | None,
    out: Path,
    device: str,
    audit: bool,
    json_path: Path | None,
    **options: Any,
) -> None:
    """Run Life in weights that a language model never uses.

    Fine-tunes the model twice on the same batches, with the machine and without. At a set
    generation the machine writes the letters PG into an attention projection, and nothing else.
    """
    from phantomgrad.lab._dormant import corpus, folder, models, picture, results
    from phantomgrad.lab._dormant.experiment import DormantSettings, Experiment

    models.require_transformers()
    settings = DormantSettings(**options)
    if not 0 < settings.lr < math.inf:
        raise InputError(f"The learning rate must be positive and finite, not {settings.lr}.")
    name = name or (models.TINY_MIXTURE if settings.host == "expert" else models.DEFAULT)
    text = corpus.load_text(text_path)
    inputs = (Path(name), *filter(None, [text_path]))
    folder.check(out, inputs)
    lab_options.check_outputs(json_path, out / folder.PICTURE, out / folder.TEXT, inputs=inputs)

    base, tokenizer, tokens = models.load(name, text, settings.seed, device)
    folder.check_space(out, base)
    experiment = Experiment(base, tokens, settings)
    with click.progressbar(
        length=2 * settings.steps,
        label="fine-tuning",
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
    ) as bar:
        run = experiment.with_machine(lambda: bar.update(1))
        baseline = experiment.baseline(lambda: bar.update(1))

    measured = {"model": name, **results.measure(experiment, run, baseline)}
    click.echo(results.summarize(measured))
    checkpoints = dict(zip(folder.CHECKPOINTS, (base, baseline.model, run.model), strict=True))
    folder.save(out, checkpoints, tokenizer, text, picture.draw(experiment, run, baseline))
    click.echo(f"saved          {plain(str(out))}: {', '.join(checkpoints)}, {folder.PICTURE}")
    if audit:
        measured["audit"] = lab_options.audit_step(
            lambda: models.next_token_loss(run.model, experiment.batches[0]) + run.tenant.loss(),
            run.model,
        )
    lab_options.write_json(json_path, measured)
    if measured["cell_errors"]:
        raise click.ClickException("The board in the weights departed from plain Life.")
