"""The base of all that kvtier's processes say to each other."""

from msgspec import Struct


class Message(Struct, frozen=True, tag=True, array_like=True):
    """It travels as an array that begins with the name of its class."""
