from collections import Counter, defaultdict

import pytest

from kvtier_tools.scale.load import TraceLoad
from kvtier_tools.scale.plan import Traffic
from kvtier_tools.traces.rows import Row
from kvtier_tools.traces.scaling import reuse

# Twenty conversations of five turns over 100 s, behind one system prompt.
ROWS = sorted(
    (
        Row(1000 * talk + 20_000 * turn, 512 * (turn + 2), 50, [0, *range(100 * talk + 1, 100 * talk + turn + 2)])
        for talk in range(20)
        for turn in range(5)
    ),
    key=lambda row: row.timestamp,
)


def planned(rate, duration_s, rows=ROWS, tenants=4):
    return TraceLoad.plan(rows, Traffic("trace", duration_s, tenants, 1, None, 8), rate, 16, 10**6)


@pytest.mark.parametrize(("rate", "duration_s"), [(2, 10), (0.05, 1000), (1, 1000), (100, 10), (37, 450), (0.001, 1)])
@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], [Row(0, 9, 1, [n]) for n in range(7)]], ids=["talks", "one", "burst"])
def test_a_load_has_the_asked_rate_and_duration_whatever_the_trace(rate, duration_s, rows):
    load = planned(rate, duration_s, rows)
    times_s = [scheduled.at_s for scheduled in load.schedule()]
    assert len(times_s) == max(1, rate * duration_s)
    assert times_s == sorted(times_s) and times_s[0] >= 0 and times_s[-1] < duration_s


def test_copies_neither_arrive_together_nor_hit_each_other():
    load = planned(10, 300)
    numbered = list(load.schedule())
    assert max(Counter(int(scheduled.at_s // 10) for scheduled in numbered).values()) < 120
    assert max(Counter(scheduled.at_s for scheduled in numbered).values()) < load.copies / 2
    assert reuse([load.arrival(scheduled).row for scheduled in numbered]) == pytest.approx(reuse(ROWS), abs=0.08)
    assert reuse([load.arrival(scheduled).row for scheduled in numbered]) <= reuse(ROWS)


def test_a_conversation_keeps_to_one_tenant_and_every_tenant_gets_some():
    load, tenants = planned(3, 100), defaultdict(set)
    for scheduled in load.schedule():
        tenants[load.arrival(scheduled).row.hash_ids[1]].add(load.tenant(scheduled))
    assert {len(some) for some in tenants.values()} == {1}
    assert set().union(*tenants.values()) == {0, 1, 2, 3}
