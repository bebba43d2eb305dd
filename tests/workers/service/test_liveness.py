from kvtier_workers import messages as m
from kvtier_workers.service.liveness import EngineLiveness


def test_a_hung_engine_stays_stalled_after_its_requests_have_left_until_it_answers():
    liveness = EngineLiveness((sent := []).append, 0)
    assert ([liveness.check(now, 1) for now in (0, 30)], sent) == ([0, 30], [])
    assert ([liveness.check(now, 0) for now in (31, 40)], sent) == ([31, 40], [m.Ping()])
    liveness.hear(41)
    assert liveness.check(41.5, 0) == 0 and len(sent) == 1


def test_an_idle_engine_is_stalled_only_from_a_ping_that_it_leaves_unanswered():
    liveness = EngineLiveness((sent := []).append, 0)
    assert liveness.check(1000, 0) == 0
    liveness.hear(1000)
    assert ([liveness.check(now, 0) for now in (2000, 2007)], sent) == ([0, 7], [m.Ping()] * 2)
