"""Workers of different releases meet in a rolling upgrade, so a frame changes only with `VERSION`."""

import msgpack
import pytest

from kvtier.core.blocks import Block, Owner
from kvtier.runtime.framing import PREFIX_BYTES, frame
from kvtier.store.peers.messages import HandoverRun, Hold
from kvtier.transfer import frames as f

KEY = bytes(32)


@pytest.mark.parametrize(
    ("message", "wire"),
    [
        (f.GetBlocks([KEY], b"d"), ["Want", [KEY], b"d"]),
        (
            f.Head(Block(KEY, None, 0, Owner("t", "1"), -1.0, 2.0)),
            ["Head", [KEY, None, 0, ["t", "1"], -1.0, 2.0, False]],
        ),
        (
            f.OfferHandover("h", 9, [HandoverRun([KEY], None, 0, "t", 3.0, True, [Hold(1, 7, 8, 9)])], 4.0),
            ["Take", "h", 9, [[[KEY], None, 0, "t", 3.0, True, [[1, 7, 8, 9]]]], 4.0],
        ),
        (f.HandoverTaken(5), ["Taken", 5]),
    ],
)
def test_a_frame_is_as_its_version_has_it(message, wire):
    data = frame(message)
    assert int.from_bytes(data[:PREFIX_BYTES], "little") == len(data) - 4
    assert msgpack.unpackb(data[PREFIX_BYTES:]) == wire
