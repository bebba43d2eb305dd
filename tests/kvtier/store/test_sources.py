"""A tier that meets the `BlockSource` contract is hit, with no change to the store or the engine."""

from kvtier.core.blocks import Tier
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of

PROMPT = [1] * (6 * BLOCK + 1)


class Archive:
    """The blocks of another rig's host pool, each of which takes a turn to come."""

    tier = Tier.PEER

    def __init__(self, rig, blocks, reads, fetch):
        self.rig, self.blocks, self.reads, self.fetch = rig, blocks, reads, fetch

    def has(self, index):
        return self.fetch.keys[index] in self.blocks

    def refusal(self, now):
        return None

    def read(self, index, most, on_block):
        block, data = self.blocks[self.fetch.keys[index]]

        def arrive():
            if not data:
                return on_block(None, "failed")
            self.rig.host_bytes[slot := self.rig.host.take("t")] = data
            return on_block(self.rig.host.publish(block, slot, self.fetch.used_at), None)

        self.reads.append(arrive)
        return 1

    def is_reading(self):
        return bool(self.reads)

    def is_queueing(self):
        return False

    def close(self, now, *, was_slow, delivered):
        pass


def ask_with_archive(unreadable_depth=None):
    source, rig, reads = Rig(), Rig(), []
    source.ask(PROMPT)
    blocks = {
        entry.block.key: (entry.block, None if entry.block.depth == unreadable_depth else source.host_bytes[entry.slot])
        for entry in source.host.directory
    }
    rig.ask(PROMPT[: 2 * BLOCK + 1])
    rig.store.sources.append(lambda fetch: Archive(rig, blocks, reads, fetch))
    assert list(rig.store.locate(keys_of(PROMPT))) == [Tier.HOST] * 2 + [Tier.PEER] * 4  # as vLLM asks
    request_id = rig.submit(PROMPT)
    while rig.turn() or reads:
        if reads:
            reads.pop(0)()
    rig.settle()
    assert rig.answers[request_id] == expected_answer(PROMPT, 1)
    rig.assert_nothing_lost()
    report = rig.reports[request_id]
    return report.cached[Tier.DEVICE] // BLOCK, report.cached[Tier.PEER] // BLOCK, report.miss_reason


def test_a_new_source_continues_a_hit_where_the_faster_tiers_end():
    assert ask_with_archive() == (2, 4, None)


def test_a_block_that_a_source_fails_to_read_ends_the_hit_and_the_rest_is_computed():
    assert ask_with_archive(unreadable_depth=4) == (2, 2, "load_failed")
