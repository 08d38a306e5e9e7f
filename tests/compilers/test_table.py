import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from phantomgrad._cli import main
from phantomgrad.lab._compilers import probes, ptx, survey, table, via_c, worker
from phantomgrad.lab._compilers.settings import (
    DTYPES,
    UNSAFE_MATH,
    BackendResult,
    Setting,
    UnavailableError,
)

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

KERNEL = """
.visible .entry k(.param .u64 k_param_0, .param .u64 k_param_1)
{
    .reg .f32 %f<4>;
    ld.param.u64 %rd1, [k_param_0];
    ld.param.u64 %rd2, [k_param_1];
    cvta.to.global.u64 %rd3, %rd2;
    ld.global.f32 %f1, [%rd1+4];  // u
    BODY
    @%p1 st.global.b32 [ %rd3 + 0 ], { %f3 };
    ret;
}
"""


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(setting):
    return set(survey.SettingRow(setting, worker.measure(setting)).verdicts.values())


def fake_compiler(name, script, monkeypatch):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_probe_survives_plain_rounding(dtype):
    assert verdicts(Setting("eager", dtype)) == {"survives"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_probe_notices_arithmetic_that_rounds_only_at_the_end(dtype):
    large = probes.large_operands(Setting("eager", dtype).constant)
    wide = [probes.program(large, lane) for lane in probes.small_operands(dtype)]
    assert not any(probes.intact(dtype, np.array(wide).astype(dtype).tolist()).values())


def test_a_phantom_without_its_derivative_has_not_survived():
    outputs = worker.measure(Setting("eager")).outputs
    row = survey.SettingRow(Setting("eager"), BackendResult("", outputs, slopes=[0.0]))
    assert row.verdicts["phantom"] == "cancelled"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("backend", ["torchscript", "export", "aot_eager"])
def test_tracing_keeps_every_probe(backend):
    assert verdicts(Setting(backend)) == {"survives"}


def test_inductor_with_unsafe_math_cancels_every_probe():
    # In a process of its own: loading such a kernel makes the processor flush subnormals to zero.
    row = survey.measure(Setting("inductor", options=(UNSAFE_MATH,)), timeout=600)
    assert set(row.verdicts.values()) == {"cancelled"}, row.reason


def test_xla_cancels_no_constant_that_it_cannot_see():
    assert verdicts(Setting("jax.jit", operand="argument")) == {"survives"}
    assert verdicts(Setting("jax.jit", operand="barrier")) == {"survives"}


def test_the_command_shows_fast_math_cancelling_the_phantom_and_spoiling_a_sum():
    result = CliRunner().invoke(main, "lab compilers --only GCC --json t.json --markdown t.md")
    assert result.exit_code == 0
    data = json.loads(Path("t.json").read_text())
    for probe in probes.PROBES:
        assert [row[probe.name] for row in data["rows"]] == ["survives", "cancelled", "survives"]
    strict, fast, ordered = (row["relative_error"] for row in data["long_sum"]["rows"])
    assert strict == ordered < 1e-7 < 1e-4 < fast
    assert "| gcc | float32 | -O3 -ffast-math | cancelled |" in Path("t.md").read_text()
    assert data["rows"][0]["version"] in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--only inducter", "Did you mean inductor?"),
        ("--json missing/t.json", "folder does not exist"),
        ("--timeout 0", "--timeout"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, cause):
    result = CliRunner().invoke(main, f"lab compilers {arguments}")
    assert result.exit_code == 2
    assert cause in result.output


def test_a_missing_compiler_is_not_available(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnavailableError, match="clang is not on PATH"):
        worker.measure(Setting("clang"))


@pytest.mark.parametrize(
    ("script", "timeout", "reason"),
    [
        ("echo 'error: a | <b>' >&2; exit 3", 100, r"status 3. error: a \| \<b>"),
        ("kill -SEGV $PPID", 100, "crashed (Segmentation fault"),
        ("sleep 600", 1, "no answer within 1 s"),
    ],
)
def test_a_broken_compiler_costs_its_row_only(script, timeout, reason, monkeypatch):
    fake_compiler("clang", script, monkeypatch)
    row = survey.measure(Setting("clang"), timeout=timeout)
    assert set(row.verdicts.values()) == {"not available"}
    assert reason in table.as_markdown([row])


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("add.f32 %f2, %f1, 0f4E800000;\nadd.rn.f32 %f3, %f2, 0fCE800000;", 0),
        ("mov.b32 %f3, %f1;", 0.5),
        ("mov.b32 %f3, 1065353216;", 1),
    ],
)
def test_ptx_is_read_in_float32(body, result):
    assert ptx.evaluate(KERNEL.replace("BODY", body), [9, 0.5], 1) == [result]


@pytest.mark.parametrize(
    "body", ["sin.approx.f32 %f3, %f1;", "add.rz.f32 %f3, %f1, %f1;", "bra L;"]
)
def test_ptx_that_cannot_be_read_gives_no_verdict(body):
    with pytest.raises(UnavailableError, match="cannot be read"):
        ptx.evaluate(KERNEL.replace("BODY", body), [9, 0.5], 1)


@needs_nvcc
def test_nvcc_without_a_gpu_is_marked_as_read(monkeypatch):
    monkeypatch.setattr(via_c, "has_gpu", lambda: False)
    setting = Setting("nvcc", options=("--use_fast_math",))
    row = survey.SettingRow(setting, worker.measure(setting))
    assert "--use_fast_math (read, not run) | survives" in table.as_markdown([row])


@needs_triton
def test_triton_keeps_every_probe():
    assert verdicts(Setting("triton")) == {"survives"}


@needs_nvcc
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nvcc_runs_on_a_gpu():
    outcome = worker.measure(Setting("nvcc"))
    assert outcome.method == "run"
    assert all(probes.intact("float32", outcome.outputs).values())
