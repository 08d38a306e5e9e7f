import shutil
import subprocess
import sys

import pytest
import torch
from machines.specimen_cases import SPECIMENS, needs_cxx, needs_nvcc

from phantomgrad import InputError
from phantomgrad.lab import specimens
from phantomgrad.lab.specimens import _build, _operators


def life(board):
    rows, columns = board.shape
    padded = board.repeat(3, 3)[rows - 1 : 2 * rows + 1, columns - 1 : 2 * columns + 1]
    neighbours = padded.unfold(0, 3, 1).unfold(1, 3, 1).sum((2, 3)) - board
    return ((neighbours == 3) | ((neighbours == 2) & (board == 1))).float()


@pytest.mark.parametrize("lr", [1.0, 0.1, 1 / 16])
@pytest.mark.parametrize(("specimen", "device"), SPECIMENS)
def test_a_specimen_runs_life_in_part_of_a_weight_at_zero_loss(specimen, device, lr):
    start = (torch.rand(20, 20, generator=torch.Generator().manual_seed(0)) < 0.4).float()
    weight = start.to(device, copy=True).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=lr)
    expected = start.clone()
    for _ in range(30):
        optimizer.zero_grad()
        loss = specimen(weight[2:14, 3:18], lr)
        loss.backward()
        optimizer.step()
        expected[2:14, 3:18] = life(expected[2:14, 3:18])
        assert loss.item() == 0
        torch.testing.assert_close(weight.detach().cpu(), expected)
    assert expected[2:14, 3:18].any()


@pytest.mark.parametrize(("specimen", "device"), SPECIMENS)
def test_a_specimens_gradient_scales_with_its_weight_in_the_loss(specimen, device):
    board = torch.zeros(4, 4, device=device)
    board[1, 1] = 1
    (0.25 * specimen(board.requires_grad_())).backward()
    assert torch.equal(board.grad, 0.25 * board)


@pytest.mark.parametrize(("specimen", "device"), SPECIMENS)
def test_arguments_that_would_change_the_gradient_are_refused(specimen, device):
    board = torch.zeros(4, 4, device=device)
    for wrong in (board.double(), board[0], board[:0]):
        with pytest.raises(InputError, match="float32 matrix"):
            specimen(wrong)
    with pytest.raises(InputError, match=r"lr >= 0\.0625"):
        specimen(board, lr=0.01)


def test_the_cuda_specimen_refuses_a_board_on_the_cpu():
    with pytest.raises(InputError, match="runs on cuda, and the board is on cpu"):
        specimens.cuda_operator(torch.zeros(4, 4))


@needs_cxx
@needs_nvcc
def test_the_cuda_specimen_compiles_and_registers_without_a_gpu():
    _operators._register_cuda_kernels()
    assert b".nv_fatbin" in _build.build_cuda().read_bytes()
    for name in ("life_term", "life_gradient"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            f"phantomgrad_specimen::{name}", "CUDA"
        )


@needs_cxx
def test_the_operator_is_built_once(monkeypatch):
    library = _build.build_cpp()
    monkeypatch.delattr(subprocess, "run")
    assert _build.build_cpp() == library


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    for variable in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(InputError, match=r"Install g\+\+ or clang\+\+"):
        _build.build_cpp()
    with pytest.raises(InputError, match="nvcc was not found"):
        _build.build_cuda()


@needs_cxx
def test_a_failed_build_shows_the_compilers_message_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", f"{shutil.which('c++')} --no-such-flag")
    with pytest.raises(InputError, match=r"(?s)could not build.*no-such-flag"):
        _build.build_cpp()
    assert not list((tmp_path / "phantomgrad").iterdir())


def test_importing_the_lab_loads_no_specimen():
    script = "import sys, phantomgrad.lab; sys.exit('phantomgrad.lab.specimens' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
