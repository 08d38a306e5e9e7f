"""`phantomgrad diff`: what training did to a checkpoint."""

import sys
from pathlib import Path

import click

from phantomgrad._cli.output import Output, report_options

_FILE = click.Path(path_type=Path)


@click.command("diff", short_help="Say what training did that the data does not explain.")
@click.argument("base")
@click.argument("later", metavar="TUNED [MORE]...", nargs=-1, required=True)
@click.option(
    "--text",
    "texts",
    type=_FILE,
    metavar="FILE",
    multiple=True,
    help="Training text: plain text, JSON Lines, CSV or Parquet.",
)
@click.option(
    "--column",
    "columns",
    metavar="NAME",
    multiple=True,
    help="A column of --text that was trained on.  [default: text, messages or the only one]",
)
@click.option(
    "--token-ids",
    "id_files",
    type=_FILE,
    metavar="FILE",
    multiple=True,
    help="Training token ids: integers as text, JSON, Parquet, .npy or .bin.",
)
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name.  [default: TUNED's]")
@click.option("--embedding", metavar="TENSOR", help="The table that token ids index.")
@report_options
def command(
    base: str,
    later: tuple[str, ...],
    texts: tuple[Path, ...],
    columns: tuple[str, ...],
    id_files: tuple[Path, ...],
    tokenizer: str | None,
    embedding: str | None,
    output: Output,
) -> None:
    """Say what training did to a checkpoint that the data does not explain.

    A checkpoint is a safetensors, PyTorch or .npz file, an index of shards, a model folder, a
    distributed checkpoint, a LoRA adapter or a Hugging Face hub name. Give several in the order
    of training to see a block over time.

    With --text or --token-ids (each can be repeated), rows of the embedding that the data never
    looks up are examined too.
    """
    from phantomgrad._diff import checkpoint, compare, dormant, lora, records, tokens

    if (tokenizer or embedding) and not (texts or id_files):
        raise click.UsageError("--tokenizer and --embedding need --text or --token-ids.")
    if columns and not texts:
        raise click.UsageError("--column needs --text.")
    output.check(*texts, *id_files)
    examples = [records.texts(path, columns) for path in texts]
    first, *rest = checkpoints = [checkpoint.open_checkpoint(name) for name in (base, *later)]
    output.check(*(file for opened in checkpoints for file in opened.files))
    usage = None
    if texts or id_files:
        if texts and not tokenizer:
            is_bare_adapter = lora.is_adapter(rest[-1]) and not tokens.is_saved_with(later[-1])
            tokenizer = base if is_bare_adapter else later[-1]
        ids = tokens.looked_up(examples, id_files, tokenizer)
        scope = tuple(sentence for text in examples for sentence in text.scope)
        usage = dormant.Usage(frozenset(ids), embedding, scope)
    sys.exit(output.emit(compare.compare(first, rest, usage)))
