import itertools
import random

import msgspec
import pytest

from kvtier.core import purge_log
from kvtier.core.blocks import Owner
from kvtier.core.purge_log import PurgeLog, PurgeNews, PurgeRecord
from kvtier.core.purge_target import EVERYTHING, PurgeTarget

A, B = Owner("a", ""), Owner("b", "")


def purge(log, tenant, wall_ns=0):
    target = PurgeTarget(tenants=frozenset([tenant]))
    log.merge(PurgeNews((record := PurgeRecord(log.new_id(wall_ns, random.randbytes(8)), target),)))
    return record


@pytest.fixture(autouse=True)
def short_log(monkeypatch):
    monkeypatch.setattr(purge_log, "MAX_RECORDS", 8)
    random.seed(0)


def test_copies_agree_in_any_order_and_each_purge_is_new_once():
    logs = [PurgeLog() for _ in range(3)]
    records = [purge(log, "a") for log in logs]
    learned = [record for giver, taker in itertools.permutations(logs, 2) for record in taker.merge(giver.since(0))]
    assert sorted(learned, key=lambda record: record.id) == sorted(records * 2, key=lambda record: record.id)
    assert len({log.digest for log in logs}) == 1


def test_a_request_is_touched_only_by_later_purges_of_its_owner():
    log = PurgeLog()
    purge(log, "a")
    position = log.position
    purge(log, "b")
    assert [log.touches(owner, at) for at in (0, position) for owner in (A, B)] == [True, True, False, True]


def test_forgetting_costs_a_copy_that_kept_up_nothing_and_one_that_did_not_everything():
    log, close, behind = PurgeLog(), PurgeLog(), PurgeLog()
    for number in range(30):
        record = purge(log, "a", wall_ns=1000 - number)
        assert close.merge(log.since(log.position - 1)) == [record]
        if number == 3:
            behind.merge(log.since(0))
    assert len(log.since(0).records) <= 8 and log.touches(B, 0)
    assert behind.merge(log.since(0))[0].target == EVERYTHING
    assert log.digest == close.digest == behind.digest and not behind.merge(log.since(0))


def test_a_stored_log_is_the_same_log():
    log, again = PurgeLog(), PurgeLog()
    for _ in range(11):
        purge(log, "a")
    again.merge(msgspec.json.decode(msgspec.json.encode(log.since(0)), type=PurgeNews))
    assert again.digest == log.digest and not again.merge(log.since(0))
