"""What the router knows of partial last blocks. It looks only for the few that can change a request's way."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from kvtier.core.groups import partial_key, partial_keys, partial_tokens
from kvtier.core.keys import TOKEN_BYTES, Key
from kvtier_router.fleet.view import WorkerView
from kvtier_router.routing.policy import Choice


def tail_key(
    root: Key, keys: list[Key], packed_tokens: bytes, block_size: int, extras: Mapping[int, bytes] | None = None
) -> Key | None:
    """Of the tokens after a prompt's last full block, if there are any."""
    rest = packed_tokens[len(keys) * block_size * TOKEN_BYTES :]
    extra = extras.get(len(keys), b"") if extras else b""
    return (
        partial_key(keys[-1] if keys else root, rest, extras=extra)
        if 0 < len(rest) < block_size * TOKEN_BYTES
        else None
    )


def with_peer_tail(
    choice: Choice,
    views: Iterable[WorkerView],
    keys: list[Key],
    packed_tokens: bytes,
    block_size: int,
    extras: Mapping[int, bytes] | None = None,
) -> Choice:
    """Name the longest partial block that the chosen peer has after its full ones, as where the last turn ended."""
    if not (peer := choice.peer):
        return choice
    mirror = next(view.mirror for view in views if view.peer_address == peer.address)
    start = peer.blocks * block_size * TOKEN_BYTES
    extra = extras.get(peer.blocks, b"") if extras else b""
    tails = partial_keys(keys[peer.blocks - 1], packed_tokens[start : start + (block_size - 1) * TOKEN_BYTES], extra)
    tokens = max(map(partial_tokens, filter(mirror.tiers_of, tails)), default=0)
    return replace(choice, peer=structs.replace(peer, partial_tokens=tokens))
