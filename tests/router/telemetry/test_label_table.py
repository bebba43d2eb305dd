from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from kvtier_router.telemetry.labels import IDLE_S, OTHER, LabelLimits, Labels, LabelTable


def table_of(tenants=10, routes=6, tenant_routes=6):
    return LabelTable(LabelLimits(tenants, routes, tenant_routes), list)


def granted(table, tenant, route, now=0.0):
    return table.row(Labels(tenant, "m", route), now)[0]


def places(table, now=0.0):
    return Counter(labels.tenant for labels, _ in table.rows(now) if labels.route not in ("", OTHER))


def test_routes_past_a_tenants_limit_share_one_row_and_known_ones_keep_theirs():
    table = table_of(tenant_routes=2)
    assert [granted(table, "a", route).route for route in "wxyzw"] == ["w", "x", OTHER, OTHER, "w"]
    assert granted(table, "a", "") == Labels("a", "m")
    assert len(table.rows(0)) == 4


def test_a_tenant_that_has_every_route_row_gives_up_its_share():
    table = table_of()
    for number in range(100):
        granted(table, "greedy", str(number))
    granted(table, "greedy", "0")
    for number in range(100):
        granted(table, "late", str(number))
        granted(table, "greedy", f"more {number}")
    assert places(table) == {"greedy": 3, "late": 3}
    assert granted(table, "greedy", "0").route == "0"


def test_idle_labels_make_room_for_new_ones():
    table = table_of(tenants=1, tenant_routes=2)
    granted(table, "a", "old")
    granted(table, "a", "busy")
    granted(table, "a", "busy", IDLE_S - 1)
    assert granted(table, "a", "new", IDLE_S).route == "new"
    assert granted(table, "b", "r", IDLE_S) == Labels(OTHER, "m", OTHER, OTHER)
    assert granted(table, "b", "r", 2 * IDLE_S) == Labels("b", "m", "r")


_LABEL = st.sampled_from(["", OTHER, "x", "y", "z"])


@given(
    st.lists(st.tuples(st.sampled_from("abcde"), _LABEL, _LABEL, st.sampled_from([0, 0, 0, IDLE_S / 3])), min_size=20)
)
def test_the_limits_always_hold_and_every_request_has_a_row(requests):
    table, now = table_of(tenants=3, routes=5, tenant_routes=3), 0.0
    for tenant, route, version, pause_s in requests:
        now += pause_s
        labels, row = table.row(Labels(tenant, "m", route, version), now)
        rows = dict(table.rows(now))
        assert rows[labels] is row and labels.tenant in (tenant, OTHER)
        held = Counter(key.tenant for key in rows if (key.route, key.prompt_version) not in (("", ""), (OTHER, OTHER)))
        assert held.total() <= 5 and max(held.values(), default=0) <= 3
        assert len({key.tenant for key in rows} - {OTHER}) <= 3
