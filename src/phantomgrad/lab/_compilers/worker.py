"""Measure one setting: `python -m` this, with the setting as JSON and a scratch folder."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from phantomgrad.lab._compilers.settings import BackendResult, Setting, UnavailableError

ANSWER = "answer.json"
_MODULES = {
    "jax": "via_jax",
    "jax.jit": "via_jax",
    "gcc": "via_c",
    "clang": "via_c",
    "nvcc": "via_c",
    "triton": "via_triton",
}


def measure(setting: Setting) -> BackendResult:
    try:
        module = import_module(f"{__package__}.{_MODULES.get(setting.backend, 'via_torch')}")
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed: pip install {error.name}") from None
    outcome: BackendResult = module.measure(setting)
    return outcome


def main(request: str, folder: str) -> None:
    os.chdir(folder)
    try:
        answer = asdict(measure(Setting(**json.loads(request))))
    except UnavailableError as error:
        answer = {"reason": str(error)}
    except Exception as error:
        answer = {"reason": f"{type(error).__name__}: {error}".strip().splitlines()[0]}
    Path(ANSWER).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
