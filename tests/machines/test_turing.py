import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phantomgrad import InputError
from phantomgrad.lab._programs import turing
from phantomgrad.lab._programs.circuits import TuringCircuit
from phantomgrad.lab._programs.program import OutOfRoom

BEAVER = "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"


@pytest.mark.parametrize(
    ("text", "transitions", "ones"),
    [
        ("1RB1LB_1LA1RZ", 6, 4),
        ("1RB1LB_1LA---", 6, 4),
        ("1RB1RH_1LB0RC_1LC1LA", 21, 5),
        ("1RB2LB1RZ_2LA2RB1LB", 38, 9),
        (BEAVER, 107, 13),
    ],
)
def test_busy_beavers_reach_their_known_scores(text, transitions, ones):
    machine = turing.parse(text)
    config = machine.start
    for _ in range(transitions):
        assert not machine.halted(config)
        config = machine.step(config)
    assert machine.halted(config)
    assert config.ones == ones


@pytest.mark.parametrize(
    "text",
    [
        BEAVER.lower(),
        f"# The champion\r\n\r\n  {BEAVER}  # four states\r\n",
        BEAVER.replace("_", "\n"),
        BEAVER.replace("_", "_\n"),
        "1RB 1LB _ 1LA 0LC _ 1RH 1LD _ 1RD 0RA",
    ],
)
def test_layout_and_letter_case_do_not_matter(text):
    assert turing.parse(text) == turing.parse(BEAVER)


def test_h_is_an_ordinary_state_in_a_machine_that_defines_it():
    machine = turing.parse("_".join(["1RH1RZ"] * 8))
    assert not machine.halted(machine.step(machine.start))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1RB1XB_1LA1RZ", "line 1, column 5: expected a move, L or R, and found 'X'"),
        ("1RB1LB_2LA1RZ", "line 1, column 8: expected a symbol to write, 0 to 1"),
        ("1RB1LB\n1LA1RC", "line 2, column 6: expected a state, A, B, or Z to halt"),
        ("1RB1LB_1LA", "line 1, column 11: .* found the end of the state"),
        ("1RB1L_1LA1RZ", "line 1, column 6: .* found the end of the state"),
        ("1RB1LB_1LA1RZ1RZ", "line 1, column 14: expected '_' after 2 actions"),
        ("1RB1LB__1LA1RZ", "line 1, column 8: expected a state's actions"),
        ("1RB--B_1LA1RZ", "line 1, column 4: expected a symbol"),
        ("_".join(["1RA1RZ"] * 26), "line 1, column 176: .* at most 25 states"),
        ("1RA" * 11, "line 1, column 31: .* at most 10 symbols"),
        ("", "is empty"),
        ("1" * 2**21, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_its_place_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        turing.parse(text)


def assert_circuit_agrees(table):
    machine = turing.Turing(table, cells=5)
    circuit, config = TuringCircuit(machine), machine.start
    state = circuit.encode(config)
    for _ in range(20):
        state = circuit(state)
        with contextlib.suppress(OutOfRoom):
            config = config if machine.halted(config) else machine.step(config)
        assert circuit.decode(state) == config


@given(st.integers(1, 4), st.integers(2, 4), st.data())
def test_the_circuit_agrees_with_the_interpreter(states, symbols, data):
    action = st.from_regex(f"[0-{symbols - 1}][LR][A-{'ABCD'[states - 1]}Z]", fullmatch=True)
    rows = ["".join(data.draw(action) for _ in range(symbols)) for _ in range(states)]
    assert_circuit_agrees(turing.parse("_".join(rows)).table)


@given(st.integers(0, 27), st.integers(0, 3), st.text("012LRABZ_- \n#") | st.text(max_size=3))
def test_a_damaged_machine_is_refused_or_runs_like_its_circuit(place, removed, inserted):
    try:
        machine = turing.parse(BEAVER[:place] + inserted + BEAVER[place + removed :])
    except InputError:
        return
    assert_circuit_agrees(machine.table)
