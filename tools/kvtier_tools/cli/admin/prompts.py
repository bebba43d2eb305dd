"""The options that name a prompt, which several verbs take."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvtier.core.errors import SetupError, one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.prompt_file import read_prompt

PREFILL_S = 1800  # for a call that may compute a prompt
_FLAGS = "--prompt, --prompt-file and --request-file"


@dataclass(frozen=True)
class PromptOptions:
    """The options as given, and the `Prompt` messages made from them."""

    prompt: Annotated[str | None, Option("--prompt", "--prefix", help="The prompt's text.")] = None
    prompt_file: Annotated[
        Path | None, Option("--prompt-file", "--prefix-file", help="A file with that text, or - for standard input.")
    ] = None
    chat: Annotated[bool, Option("--chat", help="The text is a user's chat message.")] = False
    request_file: Annotated[Path | None, Option(help="Or a file with an OpenAI or Anthropic request body.")] = None
    tenant: Annotated[str, Option(help="Needed if there are several.")] = ""
    model: Annotated[str, Option(help="Needed if there are several. It replaces that of a body.")] = ""
    cache_salt: Annotated[str, Option(help="As its requests send it.")] = ""

    @property
    def given(self) -> bool:
        return any(value is not None for value in (self.prompt, self.prompt_file, self.request_file))

    def one(self) -> pb.Prompt:
        if sum(value is not None for value in (self.prompt, self.prompt_file, self.request_file)) != 1:
            raise AdminError(Exit.USAGE, f"give exactly one of {_FLAGS}")
        if not self.request_file:
            return self.of_text(read_prompt(self.prompt_file) if self.prompt_file else self.prompt or "")
        try:
            body = json.loads(read_prompt(self.request_file))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"the request file {self.request_file} is not one JSON value: {one_line(error)}") from None
        return self.of_body(body)

    def of_text(self, text: str) -> pb.Prompt:
        if not text:
            raise SetupError("the prompt is empty")
        return self.of_body({"messages": [{"role": "user", "content": text}]}) if self.chat else self._with(text=text)

    def of_body(self, value: object) -> pb.Prompt:
        from kvtier_tools.lint.log.bodies import is_anthropic, unwrapped

        try:
            body, url = unwrapped(value)
            text = json.dumps({"model": ""} | body, ensure_ascii=False)
        except (ValueError, RecursionError) as error:
            raise SetupError(str(error)) from None
        anthropic = body.get("messages") is not None and (url.endswith("/messages") or is_anthropic(body))
        return self._with(anthropic_body=text) if anthropic else self._with(openai_body=text)

    def _with(self, **prompt: Any) -> pb.Prompt:
        try:
            return pb.Prompt(tenant=self.tenant, model=self.model, cache_salt=self.cache_salt, **prompt)
        except UnicodeError:
            raise SetupError("the prompt is not valid Unicode") from None


def with_prompt(run: Callable[..., None]) -> Callable[..., None]:
    """Replace the second parameter of `run`, a `PromptOptions`, by one option for each of its fields."""

    @functools.wraps(run)
    def command(client: AdminClient, **options: Any) -> None:
        fields = {name: options.pop(name) for name in PromptOptions.__dataclass_fields__}
        run(client, PromptOptions(**fields), **options)

    client, _, *own = inspect.signature(run).parameters.values()
    parameters = [client, *own, *inspect.signature(PromptOptions).parameters.values()]
    del command.__wrapped__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
