"""A board beside its losses: live in a terminal, or as a GIF."""

import io
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from torch import Tensor

from phantomgrad.lab._life.rule import Referee
from phantomgrad.lab._training import Transition

_FIGURES_WIDTH = 34
_GIF_SIDE = 320
_CAPTION_HEIGHT = 34
_BACKGROUND, _DEAD, _LIVE, _INK = range(4)
_PALETTE = bytes.fromhex("0d1117 1c2430 5fd7a7 e6edf3")


def as_rows(board: Tensor) -> list[str]:
    """The board in the plaintext format."""
    return ["".join(".O"[cell != 0] for cell in row) for row in board.tolist()]


def play(transitions: Iterable[Transition], referee: Referee, fps: float) -> Iterator[Transition]:
    """Have each generation checked and shown. Only a terminal shows more than the last."""
    console = Console(highlight=False)
    animated = console.is_interactive
    with Live(console=console, auto_refresh=False, transient=True) as live:
        last, due = None, time.monotonic()
        for last in transitions:
            referee.check(last.state)
            if animated:
                time.sleep(max(due - time.monotonic(), 0))
                due = time.monotonic() + 1 / fps
                live.update(_frame(last, referee, console), refresh=True)
            yield last
    if last:
        console.print(_frame(last, referee, console))


def _frame(transition: Transition, referee: Referee, console: Console) -> Table:
    figures = Table.grid(padding=(0, 2))
    figures.add_column(no_wrap=True)
    figures.add_column(justify="right", style="bold", no_wrap=True)
    figures.add_row()
    figures.add_row("generation", f"{transition.number:,}")
    figures.add_row("optimizer steps", f"{transition.steps:,}")
    figures.add_row("task loss", f"{transition.task_loss:.6f}")
    figures.add_row("auxiliary loss", f"{transition.aux_loss:.6f}")
    figures.add_row("wrong cells", f"{referee.cell_errors:,}")

    # A board that does not fit is shrunk: a dot then stands for a square with any live cell.
    height, width = transition.state.shape
    lines = max(console.height - 4, 4) if console.is_interactive else height
    shrink = math.ceil(max(height / (2 * lines), width / max(console.width - _FIGURES_WIDTH, 8)))
    shown = F.max_pool2d(transition.state.ne(0).float()[None], shrink, ceil_mode=True)[0]
    panel = Panel(
        Text(_blocks(shown, ascii_only=console.options.ascii_only), "green", no_wrap=True),
        title="weights" if shown.shape[1] > len(" weights ") + 1 else None,
        subtitle=f"1:{shrink}" if shrink > 1 else None,
        padding=0,
    )
    frame = Table.grid(padding=(0, 2))
    frame.add_row(panel, figures)
    return frame


def _blocks(board: Tensor, *, ascii_only: bool) -> str:
    """Two rows of cells to a line of text, which makes the cells about square."""
    glyphs = " ',#" if ascii_only else " ▀▄█"
    even = F.pad(board.long(), (0, 0, 0, len(board) % 2))
    pairs = even[0::2] + 2 * even[1::2]
    return "\n".join("".join(glyphs[pair] for pair in line) for line in pairs.tolist())


def gif_frame(board: Tensor, caption: str) -> Image.Image:
    height, width = board.shape
    scale = max(_GIF_SIDE // max(height, width), 1)
    cells = torch.where(board != 0, _LIVE, _DEAD).to(torch.uint8)
    picture = Image.frombytes("P", (width, height), cells.numpy().tobytes())
    picture = picture.resize((width * scale, height * scale), Image.Resampling.NEAREST)
    size = (max(picture.width, _GIF_SIDE), picture.height + _CAPTION_HEIGHT)
    frame = Image.new("P", size, _BACKGROUND)
    frame.putpalette(_PALETTE)
    frame.paste(picture, ((frame.width - picture.width) // 2, 0))
    ImageDraw.Draw(frame).multiline_text((6, picture.height + 3), caption, fill=_INK)
    return frame


def gif_caption(transition: Transition) -> str:
    return (
        f"generation {transition.number}    step {transition.steps}\n"
        f"task loss {transition.task_loss:.6f}    auxiliary loss {transition.aux_loss:.6f}"
    )


def gif(frames: Sequence[Image.Image], fps: float) -> bytes:
    # Viewers slow down any frame that asks for less than 20 ms.
    duration = max(round(1000 / fps), 20)
    data = io.BytesIO()
    frames[0].save(data, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return data.getvalue()
