"""A model's name to its tokenizer, templates and limits, read by the code that workers read them with.

No weights are fetched, and what is cached needs no network.
"""

import contextlib
import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_tools.lint.model import Model
from kvtier_tools.model_config import ModelLayers, read_layers
from kvtier_workers import random_model
from kvtier_workers.checkpoint import NAMED_TEMPLATES, reading
from kvtier_workers.engine import architectures
from kvtier_workers.engine.model.tokenizer import export_tokenizer, load_tokenizer
from kvtier_workers.settings import DEFAULT_MODEL
from kvtier_workers.templates import Templates, given_templates

_DEFAULT_WAIT_S = 10.0
_NAMED_WAIT_S = 120.0
_CONFIG = "config.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_OTHER_FILES = (
    _CONFIG, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "chat_template.jinja", "chat_template.json",
    f"{NAMED_TEMPLATES}/default.jinja", f"{NAMED_TEMPLATES}/tool_use.jinja",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Serving:
    """How the cluster is set up, as far as that shapes a prompt."""

    model: str | None = None
    chat_template: Path | None = None
    response_template: Path | None = None
    context_tokens: int | None = None
    special_tokens_in_chats: bool = False


def load_model(serving: Serving, *, exact: bool = False) -> Model:
    """Only the default model, with no other setting, may be missing. An `exact` one tokenizes all text."""
    chat, response = (file and file.expanduser() for file in (serving.chat_template, serving.response_template))
    given = given_templates(chat, response)
    if serving != Serving():
        name = DEFAULT_MODEL if serving.model is None else serving.model
        return _read(name, find_tokenizer(name, _NAMED_WAIT_S), serving, given, exact)
    try:
        return _read(DEFAULT_MODEL, find_tokenizer(DEFAULT_MODEL, _DEFAULT_WAIT_S), serving, given, exact)
    except SetupError as error:
        model = Model()
        model.notes.append(f"There is no tokenizer, so refusals that depend on the model are not found: {error}.")
        return model


def _read(name: str, folder: Path, serving: Serving, given: Templates, exact: bool) -> Model:
    transformers.logging.set_verbosity_error()
    tokenizer = export_tokenizer(load_tokenizer(folder), folder)
    templates = tokenizer.templates.replaced_by(given)
    files = GetTokenizerResponse(
        tokenizer_json=tokenizer.json,
        chat_template=templates.chat,
        special_tokens=tokenizer.special_tokens,
        tool_chat_template=templates.tool_chat,
        response_template=templates.response,
    )
    context_tokens, vocab_size, layers = _from_config(folder)
    context_tokens = serving.context_tokens or context_tokens
    with reading("tokenizer", folder):
        model = Model(
            name,
            files,
            context_tokens=context_tokens,
            vocab_size=vocab_size,
            special_tokens_in_chats=serving.special_tokens_in_chats,
            exact=exact,
            layers=layers,
        )
    if not context_tokens:
        model.notes.append(f"No context length can be read from the model's {_CONFIG}. Give --context-length.")
    return model


def _from_config(folder: Path) -> tuple[int | None, int | None, ModelLayers | None]:
    """The context's tokens, the vocabulary's and the layers, where the folder has a config that transformers knows."""
    context_tokens = vocab_size = layers = None
    with contextlib.suppress(Exception):  # transformers reports a missing or broken file in many ways
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        context_tokens, vocab_size = architectures.context_tokens(config), config.vocab_size
        layers = read_layers(config)
    return context_tokens, vocab_size, layers


def find_tokenizer(model: str, wait_s: float) -> Path:
    if model.startswith(random_model.PREFIX):
        return random_model.shape_folder(model)
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    with contextlib.suppress(OSError):
        if model and folder.is_dir():
            return folder
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"--model {quoted(model)} is not a folder")
    if (cached := _cached(model)) and (cached / _CONFIG).is_file():
        return cached
    outcome: queue.SimpleQueue[Path | str] = queue.SimpleQueue()
    # The hub client retries for a long time, and nothing can stop it; a daemon thread can be left behind.
    threading.Thread(target=lambda: outcome.put(_fetch(model)), daemon=True).start()
    try:
        found = outcome.get(timeout=_DEFAULT_WAIT_S if cached else wait_s)
    except queue.Empty:
        found = f"no answer within {wait_s:.0f} s"
    if isinstance(found, Path):
        return found
    if cached:
        return cached
    raise SetupError(f"the model hub did not supply the tokenizer of {quoted(model)} ({found})")


def _cached(name: str) -> Path | None:
    with contextlib.suppress(ValueError, OSError):
        for file in _TOKENIZERS:
            found = try_to_load_from_cache(name, file)
            if isinstance(found, str) and Path(found).with_name("tokenizer_config.json").is_file():
                return Path(found).parent
    return None


def _fetch(name: str) -> Path | str:
    """The folder, or why there is none. The tokenizer comes last, so that its presence vouches for the rest."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # Listing first fails at once without a network, and mirrors refuse a missing file in ways of their own.
        files = {file.rfilename for file in model_info(name).siblings or ()}
        if not (tokenizer := next((file for file in _TOKENIZERS if file in files), None)):
            return f"it has none of {', '.join(_TOKENIZERS)}"
        for file in files.intersection(_OTHER_FILES):
            hf_hub_download(name, file)
        return Path(hf_hub_download(name, tokenizer)).parent
    except Exception as error:  # the hub client lets the errors of its HTTP library through
        return one_line(str(error).strip().partition("\n")[0].partition(". ")[0])[:200]
