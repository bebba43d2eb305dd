"""What a model's folder says about generating: its sampling defaults and its end tokens. Imports no torch.

The files are read directly, because transformers fills in defaults of its own, such as a top_k of 50.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvtier.config.yamlfile import first_problem
from kvtier.core.errors import SetupError, quoted
from kvtier.core.sampling import RANGES
from kvtier_workers.checkpoint import read_object

_FILE = "generation_config.json"


def _in_range(name: str) -> Any:
    least, most = RANGES[name]
    return Field(None, ge=least, le=most)


class _Defaults(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = _in_range("top_p")
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = _in_range("min_p")
    repetition_penalty: float | None = _in_range("repetition_penalty")
    presence_penalty: float | None = _in_range("presence_penalty")
    frequency_penalty: float | None = _in_range("frequency_penalty")


DEFAULT_KEYS = frozenset(_Defaults.model_fields)


def sampling_defaults(folder: Path) -> dict[str, float]:
    """What the folder's generation_config.json sets, and nothing else."""
    return defaults_in(read_object(folder / _FILE), str(folder / _FILE))


def defaults_in(config: Mapping[str, Any], source: str) -> dict[str, float]:
    """`source` names the config in an error."""
    try:
        defaults = _Defaults.model_validate(config).model_dump(exclude_none=True)
    except ValidationError as error:
        (name, *_), reason = first_problem(error)
        raise SetupError(f"{name} in {source}: {reason}") from None
    if not defaults.pop("do_sample", True):
        defaults["temperature"] = 0
    if defaults.get("top_k") == -1:  # vLLM's way to keep every token
        defaults["top_k"] = 0
    return {name: float(value) for name, value in defaults.items()}


def end_token_ids(folder: Path, tokenizer_eos: int | None, vocab_size: int) -> frozenset[int]:
    """All that the config, the generation config or the tokenizer names: a fine-tune often updates only one."""
    config = read_object(folder / "config.json")
    sources = [("config.json", config), (_FILE, read_object(folder / _FILE))]
    if isinstance(text_config := config.get("text_config"), dict):
        sources.append(("config.json", text_config))
    ids = {tokenizer_eos}
    for name, values in sources:
        named = values.get("eos_token_id")
        listed = named if isinstance(named, list) else [named]
        if not all(token is None or type(token) is int for token in listed):
            raise SetupError(f"eos_token_id in {folder / name} is {quoted(named)}; it must be an id or a list of ids")
        ids.update(listed)
    return frozenset(token for token in ids if token is not None and 0 <= token < vocab_size)
