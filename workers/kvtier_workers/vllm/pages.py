"""vLLM's groups of layers share the slots of one pool, so a copy must say whose page a slot holds."""

_SLOT_BITS = 32


def page_number(group: int, slot: int) -> int:
    """It stands for a device slot in copies. In group 0 it is the slot."""
    return group << _SLOT_BITS | slot


def group_and_slot(page: int) -> tuple[int, int]:
    return divmod(page, 1 << _SLOT_BITS)
