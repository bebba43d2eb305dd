"""A model's chat and response templates, and the files with which an operator replaces them. Imports no torch."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, one_line
from kvtier.core.text import read_text
from kvtier_workers.checkpoint import NAMED_TEMPLATES, read_object

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Templates:
    """Each is empty if there is none."""

    chat: str = ""
    tool_chat: str = ""  # for chats with tools
    response: str = ""  # JSON, in the format of transformers

    def replaced_by(self, given: "Templates") -> "Templates":
        """A given chat template is for all chats, with tools or without."""
        chats = given if given.chat else self
        return Templates(chats.chat, chats.tool_chat, given.response or self.response)


def model_templates(folder: Path) -> Templates:
    """Those of a model's folder. As in transformers, chat_template.jinja hides the ones in tokenizer_config.json."""
    config = read_object(folder / "tokenizer_config.json")
    if (file := folder / "chat_template.jinja").is_file():
        chats = {"default": _read(file, "chat template")}
    else:  # a multimodal model may have it only in its processor's file
        listed = config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template")
        chats = _by_name(listed, folder)
    for name in ("default", "tool_use"):
        if (file := folder / NAMED_TEMPLATES / f"{name}.jinja").is_file():
            chats[name] = _read(file, "chat template")
    response = config.get("response_template")
    if response and (problem := _response_problem(response)):
        log.warning("the response_template in %s is left out: %s", folder / "tokenizer_config.json", problem)
        response = None
    return Templates(chats.get("default", ""), chats.get("tool_use", ""), json.dumps(response) if response else "")


def with_processors_template(templates: Templates, folder: Path) -> Templates:
    """Where a tokenizer and an image processor each have a template, vLLM takes the tokenizer's only for tools."""
    chat = read_object(folder / "chat_template.json").get("chat_template")
    if not isinstance(chat, str) or chat in ("", templates.chat) or (folder / "chat_template.jinja").is_file():
        return templates
    return Templates(chat, templates.tool_chat or templates.chat, templates.response)


def given_templates(chat_file: Path | None, response_file: Path | None) -> Templates:
    """Those of --chat-template and --response-template. Raises SetupError unless a router can use them."""
    return Templates(
        chat=_given_chat(chat_file) if chat_file else "",
        response=_given_response(response_file) if response_file else "",
    )


def _by_name(listed: Any, folder: Path) -> dict[str, str]:
    if isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        listed = {str(each.get("name")): each.get("template") for each in listed}
    chats = listed if isinstance(listed, dict) else {"default": listed or ""}
    if not all(isinstance(template, str) for template in chats.values()):
        raise SetupError(f"the chat_template of the model in {folder} is neither text nor a list of named templates")
    return chats


def _read(file: Path, what: str) -> str:
    try:
        size_bytes = file.stat().st_size
    except OSError as error:
        raise SetupError(f"cannot read the {what} {file}: {error.strerror}") from None
    if size_bytes > _MAX_FILE_BYTES:
        raise SetupError(f"the {what} {file} has {size_bytes:,} bytes; the limit is {_MAX_FILE_BYTES:,}")
    return re.sub(r"\r\n?", "\n", read_text(file, what))


def _given_chat(file: Path) -> str:
    # Imported only when needed, because a worker's service has no other use for them.
    from jinja2 import TemplateSyntaxError, meta
    from transformers.utils.chat_template_utils import _compile_jinja_template

    # Blank lines that an editor left after the last tag would end every prompt.
    text = re.sub(r"(?<=[%#]\})\s+\Z", "", _read(file, "chat template"))
    if re.match(r'\s*(\{\s*"\w+"\s*:|"\{[{%#])', text):  # it may compile, and would put its quotes into each prompt
        raise SetupError(f"the chat template {file} is JSON; the file must hold the template's own Jinja text")
    try:
        syntax_tree = _compile_jinja_template(text).environment.parse(text)
    except TemplateSyntaxError as error:
        raise SetupError(f"the chat template {file}, line {error.lineno}: {one_line(error.message)[:300]}") from None
    except (SyntaxError, RecursionError) as error:  # Python refuses what Jinja made of it
        raise SetupError(f"the chat template {file} does not compile: {one_line(error)[:300]}") from None
    if "messages" not in meta.find_undeclared_variables(syntax_tree):
        raise SetupError(f"the chat template {file} never reads `messages`; it must be a template for transformers")
    return text


def _given_response(file: Path) -> str:
    try:
        template = json.loads(_read(file, "response template"))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the response template {file} is not JSON: {error}") from None
    if problem := _response_problem(template):
        raise SetupError(f"the response template {file} is not valid: {problem}")
    return json.dumps(template)


def _response_problem(template: Any) -> str | None:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        load_response_template(template)
    except Exception as error:  # a value of the wrong type fails in many ways
        return one_line(error)[:300]
    return None
