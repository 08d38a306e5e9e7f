import json

import pytest
from click.testing import CliRunner

from phantomgrad._cli import main


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Runs `phantomgrad lab ...` in an empty folder. Returns the result, and the JSON if any."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        report = tmp_path / "results.json"
        report.unlink(missing_ok=True)
        command = ["lab", *map(str, arguments), "--json", str(report)]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        return result, json.loads(report.read_text()) if report.exists() else None

    return invoke
