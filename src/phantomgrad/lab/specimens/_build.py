"""Compile a specimen on first use, and keep the library in the user's cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from phantomgrad._errors import InputError

_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


def build_cpp() -> Path:
    """The C++ operator as a shared library, built with `$CXX` or `c++`."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise InputError(
            f"The C++ specimen is built on demand, and the compiler {compiler[0]!r} was not "
            "found. Install g++ or clang++, or name one in CXX."
        )
    flags = [
        *("-std=c++20", "-shared", "-fPIC", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *("-lc10", "-ltorch_cpu"),
    ]
    return _build(compiler, "phantom_life.cpp", flags)


def build_cuda() -> Path:
    """The CUDA kernels as a shared library. Building needs nvcc, and no GPU."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which(toolkit / "bin" / "nvcc")
    if not nvcc:
        raise InputError(
            "The CUDA specimen is built on demand, and nvcc was not found. "
            "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
        )
    flags = ["-shared", "-Xcompiler=-fPIC"]
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        flags.append(f"-arch=sm_{major}{minor}")
    return _build([str(nvcc)], "phantom_life.cu", flags)


def _build(compiler: list[str], name: str, flags: list[str]) -> Path:
    source = _SOURCES / name
    command = [*compiler, str(source), *flags]
    recipe = (
        command,
        torch.__version__,
        source.read_bytes(),
        source.with_suffix(".h").read_bytes(),
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "phantomgrad"
    library = cache / f"{name}.{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if library.exists():
        return library
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Built aside and renamed, so that two processes never load half a library.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, library.name)
            subprocess.run([*command, "-o", built], check=True, capture_output=True, text=True)
            return built.replace(library)
    except subprocess.CalledProcessError as error:
        raise InputError(f"{compiler[0]} could not build {name}:\n{error.stderr}") from error
    except OSError as error:
        raise InputError(
            f"Cannot build {name} in {cache}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
