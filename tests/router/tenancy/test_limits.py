import contextlib
import random
from collections import Counter

import pytest

from kvtier.core.units import MIB
from kvtier.runtime.refusal import Refusal
from kvtier.runtime.shared_table import SharedTable
from kvtier_router.tenancy.limits import RequestLimits
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenant


@pytest.fixture(params=["own", "shared"])
def table(request):
    return SharedTable(1024) if request.param == "shared" else None


def tenant(name, **limits):
    return Tenant(name, name, "", b"", CacheSwitch(), **limits)


def wait_s(limits, who, now):
    try:
        with limits.admitted(who, now):
            return 0
    except Refusal as refusal:
        return refusal.retry_after_s


def test_a_rate_allows_a_minutes_burst_and_says_how_long_to_wait(table):
    limits, who = RequestLimits(9, table), tenant("a", requests_per_minute=3)
    assert [wait_s(limits, who, now) for now in (0, 0, 0, 0, 5, 20, 20)] == pytest.approx([0, 0, 0, 20, 15, 0, 20])
    assert wait_s(limits, tenant("b", requests_per_minute=3), 20) == 0


def test_concurrency_is_limited_for_a_tenant_and_in_all_and_is_freed_by_a_failure(table):
    limits, a, b = RequestLimits(2, table), tenant("a", max_concurrent=1), tenant("b")
    with limits.admitted(a, 0):
        assert [bool(wait_s(limits, who, 0)) for who in (a, b)] == [True, False]
        with limits.admitted(b, 0):
            assert wait_s(limits, b, 0)
    with pytest.raises(KeyError), limits.admitted(a, 0):
        raise KeyError
    assert wait_s(limits, a, 0) == 0


def test_a_request_whose_clock_was_read_before_the_last_ones_gets_what_is_left(table):
    limits, who = RequestLimits(9, table), tenant("a", requests_per_minute=2)
    assert [bool(wait_s(limits, who, now)) for now in (1.001, 1, 1)] == [False, False, True]


def test_the_wait_for_a_tiny_rate_is_a_day_at_most():
    limits, who = RequestLimits(9), tenant("a", requests_per_minute=1e-320)
    assert [wait_s(limits, who, now) for now in (0, 1)] == [0, 86_400]


def test_a_check_without_spending_refuses_only_a_tenant_that_is_over_its_rate(table):
    limits, who = RequestLimits(9, table), tenant("a", requests_per_minute=1)
    for _ in range(3):
        with limits.admitted(who, 0, spend=False):
            pass
    assert wait_s(limits, who, 0) == 0
    with pytest.raises(Refusal, match="a minute"), limits.admitted(who, 0, spend=False):
        pass


def test_a_full_router_refuses_the_tenant_with_most_and_admits_one_with_none(table):
    limits, rng, held = RequestLimits(40, table), random.Random(0), []
    refused = 0
    for _ in range(3000):
        name, counts = rng.choices("abcdefgh", [50, 20, 5, 1, 1, 1, 1, 1])[0], Counter(name for name, _ in held)
        place = contextlib.ExitStack()
        try:
            place.enter_context(limits.running(tenant(name)))
        except Refusal:
            refused += 1
            assert len(held) >= 40 and counts[name] > 0
        else:
            assert len(held) < 40 or counts[name] < max(counts.values())
            held.append((name, place))
        assert len(held) < 80
        if rng.random() < 0.4 and held:
            held.pop(rng.randrange(len(held)))[1].close()
    assert refused > 1000


def test_memory_is_shared_like_requests_and_comes_back(table):
    limits = RequestLimits(9, table, memory_bytes=8 * MIB)
    for _ in range(2):
        with limits.memory("loud") as first, limits.memory("loud") as second, limits.memory("quiet") as quiet:
            first.resize(8 * MIB)
            with pytest.raises(Refusal, match="8 MiB for requests are full"):
                second.resize(MIB)
            second.resize(1000)
            quiet.resize(4 * MIB)
            quiet.resize(0)
            first.resize(MIB)
            second.resize(7 * MIB)
