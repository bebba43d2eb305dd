"""Errors that a user can mend, and how the user's text appears in them."""

_MAX_QUOTED_CHARS = 120


class SetupError(Exception):
    """A command cannot do its job. The message is shown as one line, without a traceback."""


def quoted(value: object) -> str:
    """A value from outside, safe for a log, a terminal or a gRPC trailer: escaped and short."""
    text = repr(value)
    return text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:_MAX_QUOTED_CHARS]}..."


def one_line(message: object) -> str:
    """Any message on a single line, without control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(str(message).split()))
