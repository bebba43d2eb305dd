import contextlib
import json

import pytest

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier_tools.bench.neighbours.cases import CASES
from kvtier_tools.bench.neighbours.quiet import KINDS, Sample
from kvtier_tools.bench.neighbours.run import missed_targets
from kvtier_tools.cli.bench.neighbours import neighbours


@pytest.mark.parametrize(
    ("case", "beside", "peak_bytes", "told", "missed"),
    [
        ("digits", Sample(KINDS[0], 1.19), GIB - 1, ["400 too long", "an answer"], []),
        ("digits", Sample(KINDS[0], 1.21), GIB, ["400"], ["TTFT", "memory", "error"]),
        ("digits", Sample(KINDS[0], 0.1, "429 full"), 1, ["an answer"], ["TTFT", "error"]),
        ("digits", Sample(KINDS[0], 0.1), 1, ["400 too long", "500 internal error"], ["error"]),
        ("digits", Sample(KINDS[0], 0.1), 1, ["INVALID_ARGUMENT too long", "no reply in 20 s"], ["error"]),
        ("long-streams", Sample(KINDS[0], 0.1), 1, ["hung up"], []),
    ],
)
def test_each_target_can_be_missed(case, beside, peak_bytes, told, missed):
    alone = [Sample(kind, 0.1) for kind in KINDS]
    assert missed_targets(CASES[case], alone, [beside], peak_bytes, told) == missed


def test_an_unknown_case_is_refused_with_the_known_ones():
    with pytest.raises(SetupError, match=r"'digit', which is not one of .*digits"):
        neighbours(cases="digits,digit")


def test_a_case_reports_both_tenants_and_the_routers_memory(tmp_path, capsys):
    with contextlib.suppress(SetupError):  # a busy machine may miss the target for TTFT
        neighbours(cases="digits", seconds=1, out=tmp_path)
    case = json.loads((tmp_path / "neighbours.json").read_text())["cases"]["digits"]
    assert case["samples"]["beside"] and not case["quiet_failures"]
    assert set(case["missed"]) <= {"TTFT"}
    assert case["new_key_s"] and 0 < case["router_peak_bytes"] < GIB
    assert "maximum context length" in capsys.readouterr().out
