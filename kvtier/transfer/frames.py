"""What travels between two workers. A frame is a u32 length and a msgpack array; a block's bytes follow its `Head`.

An array begins with its class's name, or its `tag`. Workers of different releases meet, so those never change.

    client                                server
      Hello ────────────────────────────▶
      ◀──────────────────────── Challenge
      Proof ────────────────────────────▶
      ◀─────────────────── Welcome or End
    then, any number of times:
      GetBlocks ────────────────────────▶
      ◀── Head, bytes and Tail, per block
      ◀────────────────────────────── End
    or
      OfferHandover ────────────────────▶   (it fetches the blocks over a connection of its own)
      ◀──────────────────── HandoverTaken
"""

from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta

from kvtier.core.blocks import Block
from kvtier.core.keys import Key
from kvtier.core.message import Message
from kvtier.store.peers.messages import HandoverRun

VERSION = 2
NONCE_BYTES = 32
MAX_TAKE_S = 3600.0

Nonce = Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]


class Hello(Message, frozen=True):
    version: int
    nonce: Nonce
    reached: str = ""  # the IP:PORT at the other end of the client's socket


class Challenge(Message, frozen=True):
    nonce: Nonce
    relayed: bool = False  # that address is not the server's, so the rest is under TLS


class Proof(Message, frozen=True):
    mac: bytes
    namespace: bytes
    block_bytes: int


class Welcome(Message, frozen=True):
    mac: bytes


class GetBlocks(Message, frozen=True, tag="Want"):
    keys: Annotated[list[Key], Meta(max_length=1024)]
    log_digest: bytes


class Head(Message, frozen=True):
    block: Block


class Tail(Message, frozen=True):
    """It follows the bytes, which are hashed fastest just after sending has brought them into the CPU's cache."""

    checksum: int


class End(Message, frozen=True):
    problem: Annotated[str, Meta(pattern=r"\A[ -~]{0,300}\Z")] = ""  # it is logged


class OfferHandover(Message, frozen=True, tag="Take"):
    host: str  # of the sender's listener; if empty, the one that this connection comes from
    port: int
    handovers: list[HandoverRun]
    timeout_s: Annotated[float, Meta(gt=0, le=MAX_TAKE_S)]


class HandoverTaken(Message, frozen=True, tag="Taken"):
    blocks: int


def checksum(block: Block, data: memoryview) -> int:
    """It covers the description too, so that bytes cannot pass under another key or age."""
    state = xxhash.xxh3_64(msgspec.msgpack.encode(block))
    state.update(data)  # unlike the one-call form, this lets go of the GIL
    return state.intdigest()
