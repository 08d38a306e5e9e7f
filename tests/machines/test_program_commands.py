from pathlib import Path

import pytest

from phantomgrad.lab._programs.circuits import TuringCircuit

BEAVER = "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"
DOUBLE = "a = 2\nb = 0\nloop: dec a else end\ninc b\ninc b goto loop\nend: halt\n"


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_busy_beaver_halts_with_thirteen_ones(lab, optimizer):
    result, report = lab("turing", BEAVER, "--optimizer", optimizer)
    assert result.exit_code == 0
    assert (report["halted"], report["transitions"], report["ones"]) == (True, 107, 13)
    assert report["largest_aux_loss"] == 0
    assert report["steps"] <= 107 * (1 if optimizer == "sgd" else 12)
    assert "1[0]111111111111" in result.stdout


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop"])
def test_two_counters_add_under_each_optimizer(lab, optimizer):
    _, report = lab("minsky", "add", "--optimizer", optimizer)
    assert (report["counters"], report["largest_aux_loss"]) == ({"a": 0, "b": 13}, 0)


@pytest.mark.parametrize("lr", [2e-5, 1e-3])
def test_six_times_seven_is_computed_under_adamw(lab, lr):
    result, report = lab("minsky", "multiply", "--optimizer", "adamw", "--lr", lr)
    assert result.exit_code == 0
    assert report["counters"] == {"a": 0, "b": 7, "product": 42, "spare": 0}
    assert (report["transitions"], report["largest_aux_loss"]) == (229, 0)
    assert report["steps_per_transition"] < 12


def test_inputs_replace_the_first_values_up_to_the_widest_counter(lab):
    _, report = lab("minsky", "add", "a=2", f"B={2**62 - 3}", "--bits", 62)
    assert report["counters"] == {"a": 0, "b": 2**62 - 1}


def test_a_program_that_starts_halted_takes_no_step(lab):
    Path("stop").write_text("a = 1\nhalt\ninc a")
    result, report = lab("minsky", "stop")
    assert (result.exit_code, report["halted"], report["steps"]) == (0, True, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_however_they_were_saved(lab, encoding):
    Path("double.txt").write_text(DOUBLE, encoding=encoding, newline="\r\n")
    Path("beaver").write_text("1RB1LB_1LA1RZ\n", encoding=encoding, newline="\r\n")
    assert lab("minsky", "double.txt")[1]["counters"]["b"] == 4
    assert lab("turing", "beaver")[1]["ones"] == 4


@pytest.mark.parametrize(
    ("arguments", "transitions", "message"),
    [
        (["turing", "1RA1RA", "--tape", 8], 3, "leave the tape of 8 cells on the right"),
        (["turing", "1LA1LA", "--tape", 8], 4, "leave the tape of 8 cells on the left"),
        (["turing", BEAVER, "--max-steps", 10], 10, "used all 10 steps"),
        (["minsky", "add", "--bits", 3], 1, "counter b would pass 7"),
    ],
)
def test_running_out_is_explained_and_the_results_are_kept(lab, arguments, transitions, message):
    result, report = lab(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (report["halted"], report["transitions"]) == (False, transitions)


def test_halting_on_the_last_allowed_step_counts(lab):
    assert lab("turing", "1RB1LB_1LA1RZ", "--max-steps", 6)[1]["halted"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["minsky", "divide"], "neither a file nor an example (add, collatz, multiply)"),
        (["minsky", "add", "c=1"], "no counter 'c'"),
        (["minsky", "add", "a=-1"], "Cannot read the input 'a=-1'"),
        (["minsky", "add", "a=65536"], "16 bits hold 0 to 65535"),
        (["minsky", "add", "--lr", "nan"], "positive and finite"),
        (["turing", "missing.tm"], "Cannot read missing.tm"),
        (["turing", "1RB1LB_1XA1RZ"], "line 1, column 9"),
    ],
)
def test_bad_input_is_refused_before_training(lab, arguments, message):
    result, report = lab(*arguments)
    assert (result.exit_code, report) == (2, None)
    assert message in result.stderr


def test_a_machine_too_long_to_be_a_file_name_runs(lab):
    assert lab("turing", "_".join(["1RZ" * 10] * 25))[1]["transitions"] == 1


def test_a_rule_that_departs_from_the_interpreter_is_caught(lab, monkeypatch):
    step = TuringCircuit.__call__
    monkeypatch.setattr(TuringCircuit, "__call__", lambda self, bits: step(self, step(self, bits)))
    result, report = lab("turing", BEAVER)
    assert (result.exit_code, report["outcome"], report["transitions"]) == (1, "mismatch", 1)
