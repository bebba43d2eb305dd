"""A throw-away cluster for the demo and the benchmarks, and the text that they ask about."""

import contextlib
import itertools
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvtier.config.yamlfile import first_problem
from kvtier.core.errors import SetupError
from kvtier_tools.settings import UpSettings

FIXED_TIERS = {"host_cache": "1GiB", "disk_cache": "10GiB"}  # with `auto`, a result would depend on what is free

_TUNABLE = ("load_policy", "disk_compression", "cuda_graphs")
_PLACES = ["Alder Quay", "Birch Point", "Cedar Dock", "Dover Yard", "Elm Wharf", "Fern Basin", "Granite Pier"]
_CARGO = ["timber", "coffee", "copper wire", "wool", "salt", "glass", "barley", "paper", "olive oil", "machine parts"]
_WEATHER = ["clear", "foggy", "windy", "wet", "cold", "calm"]


@contextlib.contextmanager
def scratch_settings(parent: Path | None = None, /, **settings: Any) -> Iterator[UpSettings]:
    """Settings with free ports and a data folder that is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="kvtier-", dir=parent) as folder:
        yield settings_in(Path(folder), **settings)


def settings_in(folder: Path, /, **settings: Any) -> UpSettings:
    place = {"data_dir": folder, "grpc_port": 0, "http_port": 0}
    return UpSettings.model_validate(FIXED_TIERS | tuning() | settings | place)


def tuning() -> dict[str, str]:
    """The few `KVTIER_*` variables that apply here. Those that name folders, ports or budgets are for real servers."""
    values = {name: value for name in _TUNABLE if (value := os.environ.get(f"KVTIER_{name.upper()}"))}
    checked_settings(values, lambda name: f"KVTIER_{name.upper()}")
    return values


def checked_settings(values: dict[str, str], source: Callable[[str], str]) -> UpSettings:
    """`source` gives the flag or the variable behind a setting, for the error."""
    try:
        return UpSettings.model_validate(values)
    except ValidationError as error:
        (name, *_), reason = first_problem(error)
        raise SetupError(f"{source(str(name))}: {reason}") from None


def show_problems(line: str) -> None:
    """Pass on what a server logs, unless it is routine."""
    if " INFO " not in line and "unreachable or stopping" not in line:
        print(line, file=sys.stderr)


def logbook_entries(seed: int) -> Iterator[str]:
    """An endless, made-up harbour logbook."""
    rng = random.Random(seed)
    for day in itertools.count(1):
        yield (
            f"On day {day} the weather was {rng.choice(_WEATHER)}. A ship from {rng.choice(_PLACES)} unloaded "
            f"{rng.randint(2, 90)} crates of {rng.choice(_CARGO)}, and left with {rng.choice(_CARGO)}.\n"
        )


def load_tokenizer(model_folder: Path) -> Any:
    import transformers

    from kvtier_workers.engine.model import tokenizer

    transformers.logging.set_verbosity_error()
    return tokenizer.load_tokenizer(model_folder)


def logbook_tokens(tokenizer: Any, count: int, seed: int) -> list[int]:
    entries = logbook_entries(seed)
    tokens: list[int] = []
    while len(tokens) < count:
        tokens += tokenizer.encode(next(entries), add_special_tokens=False)
    return tokens[:count]
