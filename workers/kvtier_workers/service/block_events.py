"""The catalog's adverts as Watch events."""

from collections.abc import Iterable, Iterator

from kvtier.store.catalog import Advert
from kvtier.v1 import worker_pb2 as pb

KEYS_EACH = 16384
_PARENT_BYTES = 7


def block_events(adverts: Iterable[Advert]) -> Iterator[pb.BlockEvent]:
    for advert in adverts:
        cause = f"REMOVAL_CAUSE_{advert.cause.name}" if advert.cause else None
        has_child = bytes([advert.tiers > 0])
        for start in range(0, len(advert.keys), KEYS_EACH):
            event = pb.BlockEvent(
                keys=b"".join(advert.keys[start : start + KEYS_EACH]), tiers=advert.tiers, cause=cause
            )
            if start + KEYS_EACH >= len(advert.keys):  # a parent must not come before its own key
                event.parents = b"".join([key[:_PARENT_BYTES] + has_child for key in advert.parents])
            yield event
