"""The tokenizer that routers get from a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from kvtier.core.errors import SetupError
from kvtier_workers.checkpoint import reading
from kvtier_workers.random_model import built_in_tokenizer, is_random

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True, slots=True)
class ExportedTokenizer:
    json: str
    chat_template: str
    special_tokens: dict[str, str]


def load_tokenizer(folder: Path) -> Any:
    if is_random(folder):
        return built_in_tokenizer(folder)
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        raise SetupError(f"the model folder {folder} has no tokenizer; it needs one of {', '.join(_TOKENIZER_FILES)}")
    with reading("tokenizer", folder):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def export_tokenizer(folder: Path) -> ExportedTokenizer:
    tokenizer = load_tokenizer(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"the tokenizer in {folder} is not one of the `tokenizers` library; add a tokenizer.json")
    template = tokenizer.chat_template
    return ExportedTokenizer(
        tokenizer.backend_tokenizer.to_str(),
        (template.get("default") if isinstance(template, dict) else template) or "",
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )
