import json

import pytest
import typer
from typer.testing import CliRunner

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import Panel, save
from kvtier_tools.cli.bench.output import Out


def test_a_result_is_saved_as_json_and_as_a_chart_whatever_its_labels_hold(tmp_path):
    panels = [
        Panel("$\\no such macro$", "ms", {"$a_^$": 13_827.0, "b": 0.25}, log=True),
        Panel("zeros", "%", {"a": 0.0}, log=True),
        Panel("empty", "ms", {}),
    ]
    data, chart = save(tmp_path / "new", "x", {"a": 1}, panels)
    assert (data.name, json.loads(data.read_text())) == ("x.json", {"a": 1})
    assert (chart.name, chart.read_bytes()[:4]) == ("x.png", b"\x89PNG")


def test_an_out_that_cannot_be_written_fails_before_the_run(tmp_path):
    app, runs = typer.Typer(), []

    @app.command()
    def run(out: Out = None):
        runs.append(out)

    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--out .* is not a folder that can be written"):
        CliRunner().invoke(app, ["--out", str(tmp_path / "file" / "below")], catch_exceptions=False)
    CliRunner().invoke(app, ["--out", str(tmp_path / "new")], catch_exceptions=False)
    assert runs == [tmp_path / "new"]
