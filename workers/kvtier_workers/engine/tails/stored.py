"""The tails below the device: which there are, and which further ones are worth their writes."""

from collections import Counter, OrderedDict

from kvtier.cache.leaves import LONG_TOKENS
from kvtier.core.groups import partial_key, partial_tokens
from kvtier.core.keys import TOKEN_BYTES, Key
from kvtier.store.messages import Partials

BLOCKS_PER_TAIL = 4
TAILS_ON_CREDIT = 64
_MAX_DEBTORS = 4096


class StoredTails:
    """A mirror of the store's list. It is a hint: a tail that has gone meanwhile is a miss.

    A tail's place is its parent, or its tenant's name if it has none.
    """

    def __init__(self) -> None:
        self._copies: Counter[Key] = Counter()
        self.lengths: dict[bytes, dict[int, int]] = {}  # by place, how many tails have each length

    def __contains__(self, key: Key) -> bool:
        return key in self._copies

    def apply(self, message: Partials) -> None:
        for place, key, copies in message.changes:
            lengths, length = self.lengths.setdefault(place, {}), partial_tokens(key)
            lengths[length] = lengths.get(length, 0) + copies
            self._copies[key] += copies
            if not self._copies[key]:
                del self._copies[key]
            if not lengths[length]:
                del lengths[length]
            if not lengths:
                del self.lengths[place]

    def longest(self, place: bytes, parent: Key, packed_tokens: bytes) -> Key | None:
        """Of the tails that these tokens begin with. It takes a hash for each length, however many tails there are."""
        for length in sorted(self.lengths.get(place, ()), reverse=True):
            if length <= len(packed_tokens) // TOKEN_BYTES:
                key = partial_key(parent, packed_tokens[: length * TOKEN_BYTES])
                if key in self._copies:
                    return key
        return None


class TailBudget:
    """A tail takes a whole page below the device. So a tenant pays for each short one with full blocks."""

    def __init__(self) -> None:
        self._debts: OrderedDict[str, int] = OrderedDict()  # in blocks

    def earn(self, tenant: str, blocks: int) -> None:
        if (debt := self._debts.pop(tenant, 0) - blocks) > 0:
            self._debts[tenant] = debt

    def allows(self, tenant: str, tokens: int) -> bool:
        return tokens >= LONG_TOKENS or self._debts.get(tenant, 0) <= (TAILS_ON_CREDIT - 1) * BLOCKS_PER_TAIL

    def spend(self, tenant: str, tokens: int) -> bool:
        """Whether the tail may go below."""
        if not self.allows(tenant, tokens):
            return False
        if tokens < LONG_TOKENS:
            self._debts[tenant] = self._debts.pop(tenant, 0) + BLOCKS_PER_TAIL
            if len(self._debts) > _MAX_DEBTORS:
                self._debts.popitem(last=False)
        return True
