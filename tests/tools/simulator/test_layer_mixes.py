"""Simulated models with recurrent layers or windows."""

import json
import random
from dataclasses import replace

import pytest

from kvtier_tools.layer_mix import NAMED_MIXES, LayerMix
from kvtier_tools.simulator.hardware import REFERENCE
from kvtier_tools.simulator.spec import FleetSpec
from tests.e2e.running import kvtier
from tests.tools.simulator.test_simulator import play, row, write

PLAIN = FleetSpec(workers=2, device_tokens=80_000, host_tokens=60_000, disk_tokens=120_000)


def with_layers(text, spec=PLAIN):
    return replace(spec, hardware=replace(REFERENCE, layers=LayerMix.parse(text)))


def agents(count=100):
    """Sessions that share their tools, and add some blocks in each turn."""
    rng, histories, rows = random.Random(0), [list(range(12)) for _ in range(10)], []
    for number in range(count):
        history = rng.choice(histories)
        history += range(100 * (number + 1), 100 * (number + 1) + rng.choice([1, 3, 8, 16]))
        rows.append(row(number / 2, history, rng.randrange(1, 40)))
    return rows


def test_three_recurrent_layers_in_four_hit_as_often_in_half_the_bytes():
    half = replace(PLAIN, device_tokens=40_000, host_tokens=30_000, disk_tokens=60_000)
    plain, hybrid = play(agents(), PLAIN), play(agents(), with_layers("qwen3-next", half))
    assert hybrid.refused == plain.refused == 0
    assert hybrid.hit_rate > plain.hit_rate - 0.03 > 0.5
    assert hybrid.stored_bytes < plain.stored_bytes / 2


@pytest.mark.parametrize("name", [*NAMED_MIXES, "window:4096=32"])
def test_a_tier_keeps_its_bytes_and_holds_a_longer_prompt(name):
    spec, size_bytes = with_layers(name), PLAIN.blocks(80_000) * PLAIN.page_bytes
    assert 0 <= size_bytes - spec.blocks(80_000) * spec.page_bytes < spec.page_bytes
    assert spec.max_prompt_tokens > 1.9 * PLAIN.max_prompt_tokens


def test_stored_bytes_are_the_spine_and_one_snapshot():
    spec = with_layers("full=1,state:512=3")
    assert play([row(0, range(20))], spec).stored_bytes == (20 + 3) * spec.page_bytes == 23 * PLAIN.page_bytes // 4


def test_the_command_takes_a_mix_and_refuses_a_bad_one(tmp_path):
    trace = write(tmp_path / "trace.jsonl", [row(0, range(20)), row(5, range(30))])
    result = json.loads(kvtier("simulate", trace, "--workers=1", "--layers=gemma-3", "--json").stdout)
    assert result["fleet"]["layers"] == "full=10,window:1024=52"
    assert result["hit_rate"] == pytest.approx(20 * 512 / (50 * 512 + 200))
    refused = kvtier("simulate", trace, "--layers=full=1,mamba=3")
    assert refused.returncode and "'mamba=3' is no kind of layer" in refused.stderr


@pytest.mark.parametrize("text", ["", "full=0", "state:5=3", "full=1,full=2", "window=3", "full=1,state:0=1"])
def test_a_mix_that_names_no_model_is_refused(text):
    with pytest.raises(ValueError, match="layer"):
        LayerMix.parse(text)
