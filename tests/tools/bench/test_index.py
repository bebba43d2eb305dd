import json

import psutil
from typer import Typer
from typer.testing import CliRunner

from kvtier_tools.cli.bench.app import index

FLAGS = "--workers 20 --entries 5000 --prompt-blocks 100 --lookups 2 --events 300 --snapshot-blocks 20000"


def test_the_benchmark_measures_every_case_and_leaves_no_process(tmp_path):
    app, before = Typer(), set(psutil.Process().children())
    app.command()(index)
    shown = CliRunner().invoke(app, [*FLAGS.split(), "--out", str(tmp_path)], catch_exceptions=False).stdout
    result = json.loads((tmp_path / "index.json").read_text())
    assert (tmp_path / "index.png").exists()
    assert result["entries"] == 5000
    assert len({(case["shape"], case["workers"], case["caches"]) for case in result["lookups"]}) == 16
    assert all(0 < case["p50_ms"] <= case["p99_ms"] for case in result["lookups"])
    assert [case["keys_each"] for case in result["events"] if case["blocks_per_s"] > 0] == [1, 4, 16, 1024]
    assert (result["snapshot"]["blocks"], result["snapshot"]["repairs"]) == (20_000, 0)
    assert [words in shown for words in ("p99 ms", "blocks a second", "after churn", "longest stall")] == [True] * 4
    assert set(psutil.Process().children()) <= before
