"""What the model makes of a prompt: its text, by the router's renderer, and the tokens of that.

Only the tokenizer's files are fetched, never weights, and what is cached needs no network.
"""

import contextlib
import json
import logging
import os
import queue
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.text import read_text
from kvtier.runtime.refusal import Refusal
from kvtier_router.request import Chat
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_tools.lint.counting import RoughCounter, TokenCounter
from kvtier_workers.settings import DEFAULT_MODEL

os.environ["TOKENIZERS_PARALLELISM"] = "false"

_DEFAULT_WAIT_S = 10.0
_NAMED_WAIT_S = 120.0
_PROBE = [{"role": "user", "content": "Hello"}]
_PROBE_TOOL = {"type": "function", "function": {"name": "a_probe", "description": "", "parameters": {"properties": {}}}}
_TOKENIZER = "tokenizer.json"
_OPTIONAL = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


class Model:
    """A model's chat template and token counter. `notes` gathers what it had to assume."""

    def __init__(self, name: str | None, counter: TokenCounter | RoughCounter, renderer: ChatRenderer | None) -> None:
        self.name = name
        self.counter = counter
        self.notes: dict[str, None] = {}
        self._renderer = renderer
        try:
            self._shows_tools = bool(renderer and "a_probe" in renderer.render(Chat(_PROBE, [_PROBE_TOOL])))
        except Refusal:
            self._shows_tools = False

    def text(self, prompt: str | Chat) -> str:
        if isinstance(prompt, str):
            return prompt
        if self._renderer is None:
            return _plain_text(prompt)
        try:
            if self._shows_tools or not prompt.tools:
                return self._renderer.render(prompt)
            self.notes["The chat template ignores tools, so they are counted as JSON before the first message."] = None
            messages = [message | {"content": _with_calls(message)} for message in prompt.messages]
            return _json_lines(prompt.tools) + self._renderer.render(replace(prompt, messages=messages, tools=[]))
        except Refusal:
            self.notes["The model has no chat template, or it refuses some chats. They are counted as ChatML."] = None
            return _plain_text(prompt)


def load_model(name: str | None) -> Model:
    """Only the default model may be missing, and then the result says so."""
    if name is not None:
        return _read(name, find_tokenizer(name, _NAMED_WAIT_S))
    try:
        return _read(DEFAULT_MODEL, find_tokenizer(DEFAULT_MODEL, _DEFAULT_WAIT_S))
    except SetupError as error:
        model = Model(None, RoughCounter(), None)
        model.notes[f"Tokens are estimated from characters: {error}. Give --model a folder to count them."] = None
        return model


def _read(name: str, folder: Path) -> Model:
    """`AutoTokenizer` would import torch."""
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        config = _config(folder / "special_tokens_map.json") | _config(folder / "tokenizer_config.json")
        template = config.get("chat_template") or ""
        if (file := folder / "chat_template.jinja").is_file():
            template = read_text(file, "chat template")
        elif isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), "")
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        special = {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}
        return Model(name, TokenCounter(tokenizer), ChatRenderer(template, special))
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise SetupError(f"cannot load the tokenizer of {quoted(name)}: {one_line(error)[:300]}") from None


def _config(path: Path) -> dict[str, Any]:
    return dict(json.loads(read_text(path, "file"))) if path.is_file() else {}


def _plain_text(chat: Chat) -> str:
    turns = "".join(f"<|im_start|>{each['role']}\n{_with_calls(each)}<|im_end|>\n" for each in chat.messages)
    return f"{_json_lines(chat.tools)}{turns}<|im_start|>assistant\n"


def _with_calls(message: dict[str, Any]) -> str:
    return str(message["content"]) + _json_lines([call["function"] for call in message.get("tool_calls", ())])


def _json_lines(values: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def find_tokenizer(model: str, wait_s: float) -> Path:
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            if not (folder / _TOKENIZER).is_file():
                raise SetupError(f"the model folder {quoted(model)} has no {_TOKENIZER}")
            return folder
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"--model {quoted(model)} is not a folder")
    outcome: queue.SimpleQueue[Path | str] = queue.SimpleQueue()
    # The hub client retries for a long time, and nothing can stop it; a daemon thread can be left behind.
    threading.Thread(target=lambda: outcome.put(_fetch(model)), daemon=True).start()
    try:
        found = outcome.get(timeout=wait_s)
    except queue.Empty:
        found = f"no answer within {wait_s:.0f} s"
    if isinstance(found, str):
        raise SetupError(f"the model hub did not supply the tokenizer of {quoted(model)} ({found})")
    return found


def _fetch(name: str) -> Path | str:
    """The folder, or why there is none. The tokenizer comes last, so that its presence vouches for the rest."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        if isinstance(cached := try_to_load_from_cache(name, _TOKENIZER), str) and (
            Path(cached).with_name(_OPTIONAL[0]).is_file()
        ):
            return Path(cached).parent
        # Listing first fails at once without a network, and mirrors refuse a missing file in ways of their own.
        files = {file.rfilename for file in model_info(name).siblings or ()}
        if _TOKENIZER not in files:
            return f"it has no {_TOKENIZER}"
        for file in files.intersection(_OPTIONAL):
            hf_hub_download(name, file)
        return Path(hf_hub_download(name, _TOKENIZER)).parent
    except Exception as error:  # the hub client lets the errors of its HTTP library through
        return one_line(str(error).strip().partition("\n")[0].partition(". ")[0])[:200]
