"""`phantomgrad diff`: what training did to a checkpoint."""

import sys
from pathlib import Path

import click

from phantomgrad._cli.output import Output, report_options

_FILE = click.Path(path_type=Path)


@click.command("diff", short_help="Say what training did that the data does not explain.")
@click.argument("base")
@click.argument("later", metavar="TUNED [MORE]...", nargs=-1, required=True)
@click.option("--text", "texts", type=_FILE, metavar="FILE", multiple=True, help="Training text.")
@click.option(
    "--token-ids",
    "id_files",
    type=_FILE,
    metavar="FILE",
    multiple=True,
    help="Training token ids: integers as text, JSON or .npy.",
)
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name.  [default: TUNED's]")
@click.option("--embedding", metavar="TENSOR", help="The table that token ids index.")
@report_options
def command(
    base: str,
    later: tuple[str, ...],
    texts: tuple[Path, ...],
    id_files: tuple[Path, ...],
    tokenizer: str | None,
    embedding: str | None,
    output: Output,
) -> None:
    """Say what training did to a checkpoint that the data does not explain.

    A checkpoint is a safetensors file, a PyTorch state dict, an index of shards, a model folder
    or a Hugging Face hub name. Give several in the order of training to see a block over time.

    With --text or --token-ids (each can be repeated), rows of the embedding that the data never
    looks up are examined too.
    """
    from phantomgrad._diff import checkpoint, compare, dormant, tokens

    if (tokenizer or embedding) and not (texts or id_files):
        raise click.UsageError("--tokenizer and --embedding need --text or --token-ids.")
    output.check(*texts, *id_files)
    first, *rest = checkpoints = [checkpoint.open_checkpoint(name) for name in (base, *later)]
    output.check(*(file for opened in checkpoints for file in opened.files))
    usage = None
    if texts or id_files:
        ids = tokens.looked_up(texts, id_files, tokenizer or (later[-1] if texts else None))
        usage = dormant.Usage(frozenset(ids), embedding)
    sys.exit(output.emit(compare.compare(first, rest, usage)))
