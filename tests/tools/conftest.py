import json

import psutil
import pytest
from typer.testing import CliRunner

from kvtier_tools.bench import local
from kvtier_tools.cli.main import app


@pytest.fixture
def bench(tiny_model, tmp_path):
    """Runs a benchmark on the tiny model, and returns what it saved, with what it printed under `stdout`."""

    def bench(command, *flags):
        before = set(psutil.Process().children())
        arguments = ["bench", command, f"--model={tiny_model}", f"--out={tmp_path / 'out'}", *flags]
        ran = CliRunner().invoke(app, arguments, env={"KVTIER_LOAD_POLICY": "always"}, catch_exceptions=False)
        assert ran.exit_code == 0, ran.output
        assert set(psutil.Process().children()) <= before
        (saved,) = (tmp_path / "out").glob("*.json")
        assert saved.with_suffix(".png").stat().st_size
        return json.loads(saved.read_text()) | {"stdout": ran.stdout}

    return bench


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(local, "_WRITE_BEHIND_S", 0)
    monkeypatch.setattr(local, "_SPINNING_S", 0)
