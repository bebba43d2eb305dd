"""Workers of different releases meet in a rolling upgrade, so the frames between them never change."""

import msgpack
import pytest

from kvtier.core.blocks import Block, Owner
from kvtier.runtime.framing import PREFIX_BYTES, frame
from kvtier.store.peers.messages import HandoverRun
from kvtier.transfer import frames as f

KEY = bytes(32)


@pytest.mark.parametrize(
    ("message", "wire"),
    [
        (f.GetBlocks([KEY]), ["Want", [KEY]]),
        (f.Head(Block(KEY, None, 0, Owner("t", "1"), 1.0, 2.0)), ["Head", [KEY, None, 0, ["t", "1"], 1.0, 2.0]]),
        (
            f.OfferHandover("h", 9, [HandoverRun([KEY], None, 0, "t", 3.0, True)], 4.0),
            ["Take", "h", 9, [[[KEY], None, 0, "t", 3.0, True]], 4.0],
        ),
        (f.HandoverTaken(5), ["Taken", 5]),
    ],
)
def test_a_frame_is_as_in_the_first_release(message, wire):
    data = frame(message)
    assert int.from_bytes(data[:PREFIX_BYTES], "little") == len(data) - 4
    assert msgpack.unpackb(data[PREFIX_BYTES:]) == wire
