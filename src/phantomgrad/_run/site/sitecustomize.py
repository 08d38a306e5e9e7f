"""Python imports this at start-up in every process under `phantomgrad run`."""

import importlib.machinery
import importlib.util
import os.path
import sys


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start-up
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # Some other Python, which a script starts for its own ends, may not have the package.
    if importlib.util.find_spec("phantomgrad") is not None:
        from phantomgrad._run import arm

        arm.arm()
    # This file hides any other of the same name, which must still run.
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
