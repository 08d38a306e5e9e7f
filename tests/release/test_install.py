"""The package works once it is installed away from the checkout. Nothing is downloaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def pip(verb, *arguments):
    subprocess.run([sys.executable, "-m", "pip", verb, *OFFLINE, *arguments], check=True)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a Git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_is_whole_and_runs_the_demo(tmp_path, source):
    site = tmp_path / "site"
    pip("install", "--no-compile", "--target", site, source(tmp_path))
    if source is wheel:
        files = (path for path in (ROOT / "src/phantomgrad").rglob("*") if path.is_file())
        names = [path.relative_to(ROOT / "src") for path in files if path.suffix != ".pyc"]
        assert [name for name in names if not (site / name).exists()] == []

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, encoding="utf-8")

    assert str(site) in run(sys.executable, "-c", "import phantomgrad; print(phantomgrad.__file__)")
    honest, phantom = run(site / "bin/phantomgrad", "demo").split("The audit of a step")[1:]
    assert "error[" not in honest
    assert "error[rounding]" in phantom
