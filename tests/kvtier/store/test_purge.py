import pytest

from kvtier.core.blocks import Block, Owner, Peer, Tier
from kvtier.core.purge_log import PurgeNews, PurgeRecord
from kvtier.core.purge_target import PurgeTarget
from kvtier.disk_process import messages as disk_messages
from kvtier.format.index_row import Stored
from kvtier.store.peers.messages import ReceiveHandover
from kvtier.store.purge_marks import PurgeMarks
from kvtier.store.purge_replica import StoredReplica
from kvtier_workers.service.retired import Retired
from kvtier_workers.service.tiers.purge_files import PurgeFiles
from tests.kvtier.store.peers.test_handover import SHAPE, handovers_of, prompt
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of

ALL, TENANT = PurgeTarget(everything=True), PurgeTarget(tenants=frozenset("t"))


def purge(rig, target):
    return rig.do(rig.purger.purge(target))


def files_in(folders, marks):
    (files := PurgeFiles(folders, marks)).start()
    return files


def from_block(tokens, depth):
    return PurgeTarget(keys=frozenset([keys_of(tokens)[depth]]), key_tenants=frozenset("t"))


def test_a_prefix_goes_with_all_its_branches_and_nothing_else_does():
    rig, branches = Rig(**SHAPE), [prompt(3, [token] * 2 * BLOCK) for token in (2, 3)]
    for tokens in (*branches, prompt(1, [2] * BLOCK)):
        rig.ask(tokens, retention=((9, 600.0),))
    rig.ask(prompt(3), tenant="other")
    purged = purge(rig, from_block(prompt(3), 1))
    assert (purged.blocks, purged.problem) == (dict.fromkeys((Tier.DEVICE, Tier.HOST, Tier.DISK), 6), None)
    assert len(rig.stored) == 5 and not rig.disk.space.marks.all
    assert [sum(rig.ask(tokens)) // BLOCK for tokens in (*branches, prompt(1, [2] * BLOCK))] == [1, 3, 2]


def test_a_descendant_beyond_a_gap_does_not_come_back_when_the_gap_is_computed_again():
    rig = Rig(**SHAPE | {"device": 6, "disk": 0})
    rig.ask(prompt(5))
    rig.ask(prompt(5), tenant="other")
    rig.host.directory.remove(rig.host.directory.get(keys_of(prompt(5))[2]), 1)
    purge(rig, from_block(prompt(5), 1))
    rig.ask(prompt(3))
    assert sum(rig.ask(prompt(5))) == 3 * BLOCK


def test_a_prefix_that_the_worker_does_not_hold_costs_other_tenants_nothing():
    rig = Rig(**SHAPE | {"disk": 0})
    rig.ask(prompt(5), tenant="other")
    rig.host.directory.remove(rig.host.directory.get(keys_of(prompt(5), tenant="other")[1]), 1)
    assert not purge(rig, from_block(prompt(5), 0)).blocks.total() and len(rig.host.directory) == 4


@pytest.mark.parametrize("target", [ALL, TENANT, from_block(prompt(4), 0)])
@pytest.mark.parametrize("turns", range(0, 14, 2))
def test_running_requests_answer_right_and_write_nothing_back_even_when_preempted(target, turns):
    rig = Rig(device=8, host=8, disk=40, seed=turns)
    rig.ask(prompt(4))
    prompts = [prompt(4, [token]) for token in (1, 2)]
    ids = [rig.submit(tokens, 12) for tokens in prompts]
    for _ in range(turns):
        rig.turn()
    purge(rig, target)
    assert [rig.answers[request_id] for request_id in ids] == [expected_answer(tokens, 12) for tokens in prompts]
    assert not (rig.entries() or rig.stored)
    assert [sum(rig.ask(prompt(4))) for _ in range(2)] == [0, 4 * BLOCK]
    rig.assert_nothing_lost()


def test_a_peer_that_has_not_purged_brings_nothing_back_by_an_earlier_fetch_or_handover():
    source, rig = Rig(**SHAPE), Rig(**SHAPE)
    source.ask(prompt(90))
    rig.wire.peers["source"], rig.wire.hangs = source, True
    rig.submit(prompt(10), peer=Peer("source", 10))
    rig.settle()
    rig.store.handle_peer(ReceiveHandover(0, "source", handovers_of(source)[0], 60), rig.now)
    purge(rig, TENANT)
    rig.wire.hangs = False
    rig.settle()
    assert len(rig.wire.fetches) == 2 and not rig.entries()
    rig.assert_nothing_lost()


def test_a_retired_generation_is_dropped_and_neither_computed_nor_given_back():
    source, rig, old = Rig(**SHAPE), Rig(**SHAPE), frozenset([Owner("t", "")])
    for worker, generation in ((source, ""), (rig, ""), (rig, "new")):
        worker.ask(prompt(3), generation=generation)
    rig.purger.refuse(old)
    assert purge(rig, PurgeTarget(owners=old)).blocks[Tier.DISK] == 3
    rig.wire.peers["source"] = source
    rig.store.handle_peer(ReceiveHandover(0, "source", handovers_of(source)[0], 60), rig.now)
    assert sum(rig.ask(prompt(3))) == 0
    assert {entry.block.owner.generation for entry in rig.entries()} == {"new"}


def test_a_generation_is_purged_once_and_stays_retired_for_an_hour_after_a_list_leaves_it_out():
    retired, (a, b) = Retired(), (frozenset([Owner("t", generation)]) for generation in ("", "b"))
    assert retired.name(a, 0) == retired.name(a, 1) == a
    retired.note_purged(a)
    assert retired.name(a | b, 2) == b
    retired.name(b, 10_000)
    retired.name(b, 13_000)
    assert retired.all == a | b
    retired.lapse(13_601)
    assert retired.all == b and retired.name(a, 14_000) == a


@pytest.mark.parametrize("target", [TENANT, from_block(prompt(4), 0)])
def test_what_the_disk_could_not_delete_is_deleted_when_it_opens_whatever_the_clock_says(target):
    rig = Rig(**SHAPE)
    rig.now = 1000
    rig.ask(prompt(4))
    rig.read_only, rig.now = {0, 1}, 0
    assert "cannot be written" in purge(rig, target).problem and len(rig.stored) == 4
    rig.read_only, rig.now = set(), 100
    rig.ask(prompt(2), tenant="other")
    rig.crash_disk()
    assert len(rig.disk.directory) == 2
    assert rig.do(rig.purger.confirm()) is None and not rig.disk.space.marks.all
    rig.assert_nothing_lost()


@pytest.mark.parametrize("disk_is_away", [False, True])
def test_a_tenants_records_of_other_models_go_too(disk_is_away):
    rig = Rig(**SHAPE)
    blocks = [Block(tenant.encode() * 32, None, 0, Owner(tenant, "")) for tenant in "tu"]
    rig.disk.lost()
    if disk_is_away:
        assert "not running" in purge(rig, TENANT).problem
    rig.disk.handle(disk_messages.Listing(0, [Stored(block, b"old", 1) for block in blocks]))
    rig.open_disk()
    rig.stored = {(0, block.key): None for block in blocks}
    assert purge(rig, TENANT).blocks[Tier.DISK] == (not disk_is_away)
    assert list(rig.stored) == [(0, blocks[1].key)]


def test_an_environment_that_is_left_out_fails_a_purge():
    rig = Rig(**SHAPE)
    rig.disk.lost()
    rig.disk.handle(disk_messages.Opened([10, 0]))
    assert purge(rig, ALL).problem == "disk environment 1 is out of use" and rig.disk.space.marks.all


async def test_marks_are_bounded_and_saved_and_a_damaged_file_purges_everything(tmp_path):
    marks, again, damaged = PurgeMarks(), PurgeMarks(), PurgeMarks()
    file = files_in([tmp_path], marks)
    targets = [PurgeTarget(tenants=frozenset([f"t{index}"])) for index in range(40)] + [from_block(prompt(1), 0)]
    for target in targets:
        marks.add(target)
    assert await file.saved()
    assert await files_in([tmp_path], again).saved()
    assert [mark.target for mark in again.all] == [mark.target for mark in marks.all] and len(marks.all) == 32
    assert all(any(mark.target.includes(target) for mark in marks.all) for target in targets)
    (tmp_path / "purges.json").write_text("[{")
    assert await files_in([tmp_path], damaged).saved()
    assert [mark.target for mark in damaged.all] == [ALL]


async def test_the_released_files_of_marks_and_of_the_log_are_read(tmp_path):
    (tmp_path / "purges.json").write_text('[{"target": {"tenants": ["t"]}, "created_before_s": 1.5}]')
    record = '{"id": "AAAAAAAAAAAAAAAAAAAAAQ==", "target": {"everything": true}}'
    text = f'{{"member": "m", "fleet": "f", "roster": ["other"], "log": {{"records": [{record}]}}}}'
    (tmp_path / "purge-log.json").write_text(text)
    files = files_in([tmp_path], marks := PurgeMarks())
    assert [mark.target for mark in marks.all] == [TENANT] and await files.saved()
    assert (files.found.roster, [record.target for record in files.found.log.records]) == ({"other"}, [ALL])


async def test_a_drive_has_its_own_copy_of_the_log_and_the_one_furthest_behind_counts(tmp_path):
    data, drive, away, new = folders = [tmp_path / name for name in ("data", "drive", "away", "new")]
    for folder in folders:
        folder.mkdir()
    before, after = StoredReplica("m"), StoredReplica("m", log=PurgeNews((PurgeRecord(bytes(16), ALL),)))
    for some, replica in (([data, drive, away], before), ([data, drive], after)):
        (files := files_in(some, PurgeMarks())).follow(lambda replica=replica: replica)
        assert await files.saved()
    assert [PurgeFiles(some, PurgeMarks()).found for some in ([new, drive], [data, drive, away])] == [after, before]
