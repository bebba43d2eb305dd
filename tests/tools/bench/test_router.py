import itertools
import json

import psutil
import pytest
from typer.testing import CliRunner

from kvtier.core.errors import SetupError
from kvtier_tools.bench.router.chats import CONVERSATIONS, NEW_BYTES, chat_bodies
from kvtier_tools.bench.router.contenders import smg_router
from kvtier_tools.cli.main import app


@pytest.mark.parametrize(("shape", "shared"), [("last message", 15_800), ("end of message", 15_800), ("all", 0)])
def test_a_body_shares_only_its_history_with_the_turn_before(shape, shared):
    chats = [json.loads(body)["messages"] for body in itertools.islice(chat_bodies(shape, 16_000), CONVERSATIONS + 1)]
    earlier, later = ("".join(message["content"] for message in chat) for chat in (chats[0], chats[-1]))
    assert len(later) == 16_000
    assert chats[-1][-1]["role"] == "user"
    assert earlier[:shared] == later[:shared]
    assert earlier[: shared + 20] != later[: shared + 20]


def test_the_benchmark_measures_every_case_and_leaves_no_process(tiny_model, tmp_path):
    before = set(psutil.Process().children())
    flags = ["--model", str(tiny_model), "--long-tokens", "20000", "--requests", "4", "--rounds", "1", "--json"]
    flags += ["--streams", "3", "--stream-tokens", "40"]
    result = CliRunner().invoke(app, ["bench", "router", *flags, "--out", str(tmp_path)], catch_exceptions=False)
    cases = json.loads(result.stdout)["cases"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["router.json", "router.png"]
    assert len({(case["size"], case["new"]) for case in cases}) == 6
    for case in cases:
        assert case["cpu_ms"]["kvtier"] > 0
        assert case["over_smg"] is None
        assert case["prompt_tokens"] == pytest.approx(20_000 if case["size"] == "long" else 16_000, rel=0.02)
        if case["new"] == "all":
            assert case["cached_tokens"] == 0
        else:  # so the router found the worker that announced the blocks
            assert case["prompt_tokens"] - case["cached_tokens"] < NEW_BYTES + 64
    streams = json.loads(result.stdout)["streams"]
    for workers, parts in (("mock_workers", ["router"]), ("real_worker", ["router", "service"])):
        figures = streams[workers]["kvtier"]
        assert [part for part, cpu_us in figures["cpu_us_by_part"].items() if cpu_us > 0] == parts
        assert figures["cpu_us"] == pytest.approx(sum(figures["cpu_us_by_part"].values()), abs=0.2)
        assert 1 <= figures["tokens_per_chunk"] <= 40
    assert set(psutil.Process().children()) <= before


def test_an_smg_that_stops_is_reported_with_its_last_words(tmp_path):
    script = tmp_path / "smg"
    script.write_text("#!/bin/sh\necho no such flag\n")
    script.chmod(0o755)
    with pytest.raises(SetupError, match="smg has stopped: no such flag"), smg_router(script, tmp_path, []):
        pass
