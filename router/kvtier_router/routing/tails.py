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
    """Of the tokens after a prompt's last key, if there are any. They fill a block only if a draft reads ahead."""
    rest = packed_tokens[len(keys) * block_size * TOKEN_BYTES :]
    extra = extras.get(len(keys), b"") if extras else b""
    return (
        partial_key(keys[-1] if keys else root, rest, extras=extra)
        if 0 < len(rest) <= block_size * TOKEN_BYTES
        else None
    )


def with_peer_tail(
    choice: Choice,
    views: Iterable[WorkerView],
    keys: list[Key],
    packed_tokens: bytes,
    block_size: int,
    extras: Mapping[int, bytes] | None = None,
    lookahead: int = 0,
) -> Choice:
    """Name the longest partial block that the chosen peer has after its full ones, as where the last turn ended."""
    peer = choice.peer
    assert peer
    mirror = next(view.mirror for view in views if view.peer_address == peer.address)
    start = peer.blocks * block_size * TOKEN_BYTES
    extra = extras.get(peer.blocks, b"") if extras else b""
    rest = packed_tokens[start : start + (block_size - 1 + lookahead) * TOKEN_BYTES]
    held = filter(mirror.tiers_of, partial_keys(keys[peer.blocks - 1], rest, extra))
    tokens = max([0, *(partial_tokens(key) - lookahead for key in held)])  # a key covers those too
    return replace(choice, peer=structs.replace(peer, partial_tokens=tokens))
