import pytest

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
