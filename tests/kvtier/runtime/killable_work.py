"""What the children of test_killable.py run."""

import os

_greeting = [""]


def remember(greeting: str) -> None:
    _greeting[0] = greeting


def greet(names: tuple[str, ...]) -> tuple[str, int]:
    if not names:
        raise ValueError("nobody to greet")
    return f"{_greeting[0]} {' and '.join(names)}", os.getpid()


def spin() -> int:
    return sum(range(10**15))  # in C, where no Python signal handler would run


def allocate(size: int) -> int:
    return len(bytearray(size))


def fail() -> None:
    raise KeyError("a secret")
