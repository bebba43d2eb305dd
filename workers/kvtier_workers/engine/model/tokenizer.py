"""The tokenizer that routers get from a worker, checked to give text back as it was."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from kvtier.core.errors import SetupError, quoted
from kvtier_workers.checkpoint import reading
from kvtier_workers.random_model import built_in_tokenizer, is_random
from kvtier_workers.templates import Templates, model_templates

log = logging.getLogger(__name__)

_TEKKEN = "tekken.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", _TEKKEN)
# Some tokenizers drop case, layout or rare letters by design. One that changes even the plain text is broken.
_PLAIN_TEXT = "how are you doing"
_RICH_TEXT = "How are you doing?\nif x:\n    y = [1, 23.4]  # café, 猫"


@dataclass(frozen=True, slots=True)
class ExportedTokenizer:
    json: str
    special_tokens: dict[str, str]
    eos_token_id: int | None
    templates: Templates


def load_tokenizer(folder: Path) -> Any:
    return choose_tokenizer(folder)[0]


def choose_tokenizer(folder: Path) -> tuple[Any, bool]:
    """Also whether it differs from what `AutoTokenizer` makes of the folder."""
    if is_random(folder):
        return built_in_tokenizer(folder), False
    if not (present := [name for name in _TOKENIZER_FILES if (folder / name).is_file()]):
        raise SetupError(f"the model folder {folder} has no tokenizer; it needs one of {', '.join(_TOKENIZER_FILES)}")
    with reading("tokenizer", folder):
        differs = present == [_TEKKEN]
        tokenizer = _from_tekken(folder / _TEKKEN) if differs else _as_labelled(folder)
        if _round_trip(tokenizer, _RICH_TEXT) == _RICH_TEXT:
            return tokenizer, differs
        if "tokenizer.json" in present:  # the labelled class keeps only that file's vocabulary, and may not suit it
            as_saved = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            if _round_trip(as_saved, _RICH_TEXT) == _RICH_TEXT:
                log.info("%s changes text, so the model's tokenizer.json is used as it is", type(tokenizer).__name__)
                return as_saved, True
        if (returned := _round_trip(tokenizer, _PLAIN_TEXT)) != _PLAIN_TEXT:
            raise SetupError(
                f"the tokenizer in {folder} gives {quoted(_PLAIN_TEXT)} back as {quoted(returned)}; "
                "correct its tokenizer.json, or the tokenizer_class in tokenizer_config.json"
            )
        log.warning("the tokenizer gives %r back as %r", _RICH_TEXT, _round_trip(tokenizer, _RICH_TEXT))
        return tokenizer, differs


def export_tokenizer(tokenizer: Any, folder: Path) -> ExportedTokenizer:
    templates = model_templates(folder)
    if not templates.chat and isinstance(tokenizer.chat_template, str):  # built in, or generated for a tekken.json
        templates = replace(templates, chat=tokenizer.chat_template)
    return ExportedTokenizer(
        tokenizer.backend_tokenizer.to_str(),
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        tokenizer.eos_token_id,
        templates,
    )


def _as_labelled(folder: Path) -> Any:
    """Never that of `mistral_common`, which transformers prefers where it is installed, and routers cannot load."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(
            f"the tokenizer in {folder} is a {type(tokenizer).__name__}, which the `tokenizers` library does not run; "
            "it needs a tokenizer.json, and PreTrainedTokenizerFast as its tokenizer_class"
        )
    return tokenizer


def _from_tekken(file: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(file))
    tokenizer.add_bos_token = True  # as `mistral_common` does for a plain prompt
    return tokenizer


def _round_trip(tokenizer: Any, text: str) -> str:
    """As a router encodes and decodes it, less the space that some tokenizers put first."""
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation:
        backend = Tokenizer.from_str(backend.to_str())  # the original goes into the tokenizer's digest
        backend.no_padding()
        backend.no_truncation()
    try:
        ids = backend.encode(text, add_special_tokens=False).ids
    except Exception:  # a plain one, if the vocabulary has neither a letter nor the token for unknown ones
        return ""
    return str(backend.decode(ids, skip_special_tokens=False)).removeprefix(" ")
