from importlib.resources import files

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phantomgrad import InputError
from phantomgrad.lab._programs import minsky
from phantomgrad.lab._programs.circuits import MinskyCircuit
from phantomgrad.lab._programs.program import OutOfRoom


def source(name):
    return files("phantomgrad.lab._programs").joinpath("examples", f"{name}.minsky").read_text()


def trace(program):
    configs = [program.start]
    while not program.halted(configs[-1]):
        configs.append(program.step(configs[-1]))
    return configs


@given(st.integers(0, 12), st.integers(0, 12))
def test_examples_add_and_multiply(a, b):
    add, multiply = (
        minsky.parse(source(name)).with_inputs({"a": a, "B": b}, bits=8)
        for name in ("add", "multiply")
    )
    assert trace(add)[-1].counters == (0, a + b)
    assert trace(multiply)[-1].counters == (0, b, a * b, 0)


def test_two_counters_follow_the_collatz_map():
    configs = trace(minsky.parse(source("collatz")).with_inputs({"n": 6}, bits=8))
    visited = [c.counters[0] for c in configs if c.at == 0 and c.counters[1] == 0]
    assert visited == [6, 3, 10, 5, 16, 8, 4, 2, 1]


@pytest.mark.parametrize(
    "respell",
    [
        str.upper,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda text: text.replace(" = ", "=").replace(": ", " :"),
        lambda text: text.replace(":  ", ":\n"),
        lambda text: text.replace("halt", ""),
    ],
)
def test_layout_and_letter_case_do_not_matter(respell):
    assert minsky.parse(respell(source("multiply"))) == minsky.parse(source("multiply"))


def test_halt_stops_in_the_middle_of_a_program():
    assert trace(minsky.parse("a = 0\ninc a\nhalt\ninc a"))[-1].counters == (1,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1\n  jump a", "line 2, column 3: expected inc, dec, halt"),
        ("a = 1\ndec a", "line 2, column 6: expected 'else LABEL'"),
        ("a = 1\ninc", "line 2, column 4: expected a counter's name, and found the end"),
        ("a = 1\ninc b", "line 2, column 5: there is no counter 'b'"),
        ("a = 1\n\n# note\ninc a goto x", "line 4, column 12: there is no label 'x'"),
        ("a = 1\nx: inc a\nX: halt", "line 3, column 1: label 'X' is defined twice"),
        ("a = 1\nA = 2", "line 2, column 1: counter 'A' is defined twice"),
        ("a = -1", "line 1, column 5: expected a whole number"),
        ("a = 1,000", "line 1, column 6: expected the end of the line, and found ','"),
        ("a = " + "9" * 5000, "line 1, column 5: expected a whole number"),
        ("a = 1\nx: inc a else x", "line 2, column 10: expected the end of the line"),
        ("# nothing\n", "has no inc or dec instruction"),
        ("a = 1\n" + "inc a\n" * 10_001, "line 10002, column 1: a program has at most 10,000"),
        ("".join(f"c{i} = 0\n" for i in range(257)), "line 257, column 1: .* 256 counters"),
        (" " * 2**21, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_its_place_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        minsky.parse(text)


def test_an_error_points_at_the_token_and_prints_no_escapes():
    with pytest.raises(InputError) as raised:
        minsky.parse("a = 1\ninc \x1b[2J")
    assert str(raised.value).splitlines()[1:] == ["    inc  [2J", "        ^"]
    assert "\x1b" not in str(raised.value)


WORDS = ["inc", "dec", "halt", "goto", "else", "a", "loop", ":", "=", "7", "\n", "#", ""]


@given(st.data())
def test_a_damaged_program_is_refused_or_runs_like_its_circuit(data):
    words = source("add").replace("\n", " \n ").split(" ")
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, len(words) - 1))
        words[place] = data.draw(st.sampled_from(WORDS) | st.text(max_size=4))
    try:
        program = minsky.parse(" ".join(words))
    except InputError:
        return
    assert_circuit_agrees(program)


@st.composite
def programs(draw):
    labels = st.integers(0, length := draw(st.integers(1, 6)))
    lines = [f"{name} = {draw(st.integers(0, 3))}" for name in "ab"]
    for index in range(length):
        kind, counter = draw(st.sampled_from(["inc", "dec"])), draw(st.sampled_from("ab"))
        branch = f"else l{draw(labels)}" * (kind == "dec")
        lines.append(f"l{index}: {kind} {counter} goto l{draw(labels)} {branch}")
    return minsky.parse("\n".join([*lines, f"l{length}: halt"])).with_inputs({}, bits=2)


def assert_circuit_agrees(program):
    circuit, config = MinskyCircuit(program), program.start
    state = circuit.encode(config)
    for _ in range(20):
        state = circuit(state)
        try:
            config = config if program.halted(config) else program.step(config)
        except OutOfRoom:
            assert max(config.counters) == 2**program.bits - 1
        assert circuit.decode(state) == config


@given(programs())
def test_the_circuit_agrees_with_the_interpreter(program):
    assert_circuit_agrees(program)


@given(programs(), st.integers(0, 2**31))
def test_the_circuit_turns_any_integers_into_bits(program, seed):
    circuit = MinskyCircuit(program)
    shape = circuit.encode(program.start).shape
    noise = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(seed))
    assert set(circuit(noise).tolist()) <= {0, 1}
