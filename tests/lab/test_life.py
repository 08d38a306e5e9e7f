import json
import re

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from phantomgrad import InputError
from phantomgrad._cli import main
from phantomgrad.lab._life import pattern
from phantomgrad.lab._life.rule import LifeRule, Referee

GLIDER = {(0, 1), (1, 2), (2, 0), (2, 1), (2, 2)}
counts = st.frozensets(st.integers(0, 8))
cell_sets = st.sets(st.tuples(st.integers(0, 14), st.integers(0, 14))).map(lambda s: s | {(0, 0)})


@pytest.fixture
def life(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **options):
        result = CliRunner().invoke(
            main, ["lab", "life", "--json", "out.json", *arguments], **options
        )
        if result.exit_code == 0:
            result.json = json.loads((tmp_path / "out.json").read_text())
        return result

    return run


@given(counts, counts, st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_the_rule_agrees_with_the_plain_implementation(birth, survival, height, width, seed):
    rule = LifeRule(birth, survival)
    board = torch.randint(2, (height, width), generator=torch.Generator().manual_seed(seed))
    referee = Referee(rule, board)
    for _ in range(3):
        referee.check(board := rule(board))
    assert referee.cell_errors == 0
    assert LifeRule.parse(str(rule)) == rule


def test_the_referee_counts_each_wrong_cell():
    board = pattern.load("glider").board()
    referee, wrong = Referee(LifeRule(), board), LifeRule()(board)
    wrong[0, :2] = 1
    referee.check(wrong)
    assert referee.cell_errors == 2


@pytest.mark.parametrize("text", ["B3/S23", "b3s23", "23/3", "S32/B3", " B3 / S23 ", "Life"])
def test_a_rule_is_read_in_each_notation(text):
    assert LifeRule.parse(text) == LifeRule()


@pytest.mark.parametrize(
    "text",
    [
        "#N Glider\n#C x = 9, y = 9!\nx = 3, y = 3, rule = B3/S23\nbob$2bo$3o!\n",
        "\n\nX=3,Y=3,RULE=b3/s23\n\nBO$2BO$3O!\nAnything may follow.",
        "x = 3, y = 3\nbo$2\nbo$\n#C between\n3o",
        "x = 0, y = 0\n2$ 11bo $ 12bo $ 1\n0b3o\n!",
        "x = 3,\ty = 3, rule = Life,\n.A$2.A$3A!",
        "bo$2bo$3o!",
        "!Name: Glider\n!\n.O.\n..O\nOOO\n",
        "\n  .o\n  ..o  \n! between\n  ooo\n\n",
        "#C stars\n....\n..*\n...*\n.***",
    ],
)
@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-16")]
)
def test_a_glider_is_read_however_it_was_saved(tmp_path, text, newline, encoding):
    (tmp_path / "saved.txt").write_text(text, encoding=encoding, newline=newline)
    assert pattern.load(str(tmp_path / "saved.txt")).cells == GLIDER


@pytest.mark.parametrize(("comment", "rule"), [("#r 23/36", "B36/S23"), ("#r -1 -1", "B3/S23")])
def test_an_old_style_comment_gives_the_rule_unless_it_is_a_position(comment, rule):
    assert str(pattern.parse(f"{comment}\nx = 1, y = 1\no!").life_rule()) == rule


def test_a_blank_line_inside_plaintext_is_a_dead_row():
    assert pattern.parse("oo\n\noo").cells == {(0, 0), (0, 1), (2, 0), (2, 1)}


@given(cell_sets, st.integers(1, 70))
def test_any_pattern_survives_both_formats_at_any_line_width(cells, width):
    rows = ["".join(".O"[(row, column) in cells] for column in range(15)) for row in range(15)]
    tags = "$".join(row.rstrip(".") for row in rows).replace(".", "b").lower()
    rle = re.sub(r"(.)\1+", lambda run: f"{len(run[0])}{run[1]}", tags) + "!"
    wrapped = "\n".join(rle[start : start + width] for start in range(0, len(rle), width))
    assert pattern.parse(f"x = 15, y = 15\n{wrapped}").cells == cells
    assert pattern.parse("\n".join(rows)).cells == cells


PIECES = [*"bo$!.O*#\n \t\f0129,=:²٣", "x = 3, y = 3", ", rule = ", "B3/S23", ":T", "9" * 12, "#r "]


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(), max_size=20)
)
def test_any_text_gives_a_board_or_a_clear_refusal(texts):
    for text in texts:
        try:
            found = pattern.parse(text)
            found.life_rule()
            board = found.board()
        except InputError:
            continue
        assert board.sum() == len(found.cells) > 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 3, y = 3\nbo$2bz$3o!", "bad.rle: line 2, column 6: 'z' is no cell"),
        ("!c\n.O.\n.Q.", "line 3, column 2: 'Q' is no cell"),
        ("x = 3, y\nbo!", "the header should read"),
        ("x = 2, y = 3\nbo$2bo$3o!", "the cells reach x = 3"),
        ("x = 3, y = 3\nbo$2bo$3", "the count 3 has no cell after it"),
        ("x = 3, y = 3\n0o!", "a count is a number"),
        ("x = 3, y = 3, rule = B9/S23\n3o!", "not a B/S rule"),
        ("x = 3, y = 3, rule = B3/S23:K9,9\n3o!", "plain torus"),
        ("x = 3, y = 3, rule = B3/S23:T9999,9\n3o!", "a side is 1 to 512"),
        ("#Life 1.06\n0 1\n", "Save the pattern as RLE"),
        ("#C nothing\n", "no live cell"),
        ("33o!", "33x1 cells, larger than the 32x32 board"),
        ("999999999o!", "larger than any board"),
        pytest.param("9" * 100_000 + "o!", "a count is a number", id="long count"),
        pytest.param("." * 2_000_000, "too large", id="long file"),
    ],
)
def test_a_bad_pattern_exits_2_with_the_cause(life, tmp_path, text, cause):
    (tmp_path / "bad.rle").write_text(text)
    result = life("bad.rle")
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["glidr"], "glider, pulsar, pentadecathlon"),
        (["missing.rle"], "no such file"),
        (["pulsar", "--size", "20x12"], "larger than the 20x12 board"),
        (["--size", "big"], "such as 32"),
        (["--gif", "nowhere/life.gif"], "folder does not exist"),
        (["--gif", "out.json"], "another output"),
        (["--gif", "life.gif", "--generations", "5000"], "A GIF holds up to"),
        (["--lr", "nan"], "positive and finite"),
        (["--lr", "500"], "Try another --lr"),
    ],
)
def test_bad_options_exit_2_with_the_cause(life, arguments, cause):
    result = life(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("name", "period"), [("pulsar", 3), ("pentadecathlon", 15), ("glider", 128)]
)
def test_each_built_in_pattern_comes_back_with_its_period(life, name, period):
    result = life(name)
    assert result.json["period"] == period
    assert result.json["steps"] == result.json["generations"] == 128
    assert result.json["cell_errors"] == result.json["largest_aux_loss"] == 0
    assert re.search(r"auxiliary loss +0\.000000", result.stdout)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop"])
def test_the_glider_comes_home_under_each_optimizer(life, optimizer):
    results = life("--optimizer", optimizer, "--size", "6", "--generations", "24").json
    assert (results["period"], results["cell_errors"], results["largest_aux_loss"]) == (24, 0, 0)
    assert 1 < results["steps_per_transition"] < 20


def test_a_files_rule_and_torus_apply_unless_the_options_say_otherwise(life, tmp_path):
    (tmp_path / "pair.rle").write_text("x = 2, y = 1, rule = B2/S:T4,3\n2o!")
    assert life("pair.rle", "--generations", "1").json["board"] == [".OO.", "....", ".OO."]
    options = ["--generations", "1", "--rule", "B/S1", "--size", "4x2"]
    assert life("pair.rle", *options).json["board"] == [".OO.", "...."]


def test_the_gif_has_a_frame_for_each_generation(life, tmp_path):
    results = life("--size", "8", "--generations", "5", "--gif", "life.gif").json
    with Image.open(tmp_path / "life.gif") as gif:
        assert gif.n_frames == 6
        gif.seek(5)
        last = gif.convert("L")
    centres = range(20, 320, 40)
    seen = ["".join(".O"[last.getpixel((x, y)) > 128] for x in centres) for y in centres]
    assert seen == results["board"]


def test_a_terminal_shows_every_generation(life):
    terminal = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    output = life("--generations", "3", "--fps", "1000", env=terminal).stdout
    shown = re.findall(r"generation +(\d+)", re.sub(r"\x1b\[[0-9;?]*\w", "", output))
    assert set(shown) == {"1", "2", "3"}


def test_a_board_wider_than_the_terminal_is_shrunk(life):
    output = life("--size", "200x3", "--generations", "4", env={"COLUMNS": "80"}).stdout
    assert " 1:5 " in output
    assert "▀" in output


def test_a_wrong_cell_fails_the_experiment(life, monkeypatch):
    monkeypatch.setattr(LifeRule, "__call__", lambda self, board: board)
    result = life("--generations", "1")
    assert result.exit_code == 1
    assert "4 cells were wrong" in result.stderr


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_figure_shows_the_gliders_five_cells_in_each_panel(life, tmp_path, optimizer):
    life("--size", "8", "--generations", "5", "--optimizer", optimizer, "--figure", "life.png")
    with Image.open(tmp_path / "life.png") as figure:
        pixels = torch.tensor(np.array(figure.convert("RGB")))[: figure.height // 2]
    is_live = (pixels - torch.tensor([103, 0, 31])).abs().sum(-1) < 60
    areas = [int(panel.sum()) for panel in is_live[:, : int(0.92 * figure.width)].chunk(6, dim=1)]
    assert min(areas) > 0.8 * max(areas) > 300
    assert "png, svg, pdf" in life("--figure", "life.doc").stderr
