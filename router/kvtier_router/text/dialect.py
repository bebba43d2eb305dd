"""A chat in the terms of one template.

Templates differ in what they take: one call a message, ids of nine characters, no second system message, a thought
under this name or that. A template is asked what it takes by rendering small chats, so a fine-tune needs no entry in
any table.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvtier_router.images import parts
from kvtier_router.request import Chat, Json
from kvtier_router.text.efforts import Efforts

THOUGHT = "reasoning_content"
_Step = Callable[[list[Json]], list[Json]]

# DeepSeek's templates before V4 render calls and results, but leave the list of tools to the server.
_TOOL_LIST = (
    "{% if tools %}{% set tool_list %}## Tools\nYou have access to the following tools:\n"
    "{% for each in tools %}\n\n### {{ each.function.name }}\nDescription: {{ each.function.description }}\n\n"
    "Parameters: {{ each.function.parameters | default({}) | tojson }}\n{% endfor %}{% endset %}"
    "{% set first = messages[:1] if messages[0].role == 'system' else [] %}"
    "{% set messages = first + [{'role': 'system', 'content': tool_list}] + messages[first | length :] %}{% endif %}"
)
_TAGGED_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_SHORT_ID = re.compile(r"(?:\A|_)([A-Za-z0-9]{9})\Z")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_BARE_TOOL = {"type": "function", "function": {"name": "probe"}}
_SYSTEM, _USER = {"role": "system", "content": "SYSTEM"}, {"role": "user", "content": "USER"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}


class Dialect:
    """Render `source` with what `adapt` gives, and pass the text through `finish`."""

    def __init__(self, template: str, special_tokens: Mapping[str, str], image_placeholder: str = "") -> None:
        self._image_placeholder = image_placeholder
        self._only_parts = False  # it reads no content that is a string
        self._system_in_parts = False
        self.source = template
        self._special_tokens = special_tokens
        self._role_steps: list[_Step] = []
        self._tool_steps: list[_Step] = []
        self._names: set[str] = set()
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # rendering reports that
            self._names = {text for _, kind, text in jinja2.Environment().lex(template) if kind == "name"}
        if "USER" not in self._probe([_USER]):
            self._only_parts = "USER" in self._probe([parts.as_parts(_USER, with_images=False)])
        self._fills_tools = not self._probe([_USER], [_BARE_TOOL])
        self._learn_roles()
        self._learn_calls()
        self._system_in_parts = bool(image_placeholder) and not self._only_parts and self._spaces_system_parts()
        if "<｜tool▁call▁begin｜>" in template and "tools" not in self._names and "ARGUMENT" in self._probe(_turn(1)):  # noqa: RUF001
            self.source = _TOOL_LIST + template
            self._names.add("tools")
        self._thought_field = self._learn_thought()
        self._thinks = bool(self._thought_field) or "</think>" in template

    @property
    def shows_tools(self) -> bool:
        return "tools" in self._names

    def adapt(self, chat: Chat) -> Chat:
        messages = self.arranged(chat)
        if chat.has_images and not self._image_roles:
            messages = [parts.images_first(each, self._image_placeholder) for each in messages]
        if self._only_parts or self._system_in_parts or chat.has_images:
            messages = self._as_parts(messages, with_images=chat.has_images and bool(self._image_roles))
        if messages is chat.messages and not (chat.effort or chat.tools):
            return chat
        tools = list(map(_filled, chat.tools)) if self._fills_tools else chat.tools
        variables = self._efforts.variables(chat.effort) | chat.template_kwargs if chat.effort else chat.template_kwargs
        return Chat(messages, tools, chat.continue_last, chat.effort, variables, chat.has_images)

    def arranged(self, chat: Chat) -> list[Json]:
        """The messages that the template gets, with their contents still as strings."""
        messages, image_roles = chat.messages, self._image_roles if chat.has_images else ()
        if self._thinks:
            messages = [self._with_thought(each) if each["role"] == "assistant" else each for each in messages]
        if image_roles and "tool" not in image_roles:
            messages = parts.after_results(messages)
        for step in self._role_steps:
            messages = step(messages)
        if self._tool_steps and any("tool_calls" in message for message in messages):
            for step in self._tool_steps:
                messages = step(messages)
        if image_roles and "system" not in image_roles:
            parts.refuse_in("system", messages)
        return messages

    def finish(self, chat: Chat, text: str) -> str:
        if chat.has_images:
            text = parts.with_placeholders(text, self._image_placeholder)
        return text + self._efforts.empty_thought(text) if chat.effort == "none" and not chat.continue_last else text

    def ignored_fields(self, chat: Chat) -> list[str]:
        ignored = [f"chat_template_kwargs.{name}" for name in chat.template_kwargs if name not in self._names]
        return ["reasoning_effort", *ignored] if chat.effort and not self._efforts.honours(chat.effort) else ignored

    @functools.cached_property
    def _efforts(self) -> Efforts:
        return Efforts(self.source, self._names, lambda variables: self._probe([_USER], [], variables))

    @functools.cached_property
    def _image_roles(self) -> frozenset[str]:
        """Those in whose messages the template shows an image part. None, if it takes only strings."""

        def shows(messages: list[Json], index: int) -> bool:
            def render(content: str) -> str:
                changed = [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]
                return self._probe(changed, [], with_images=True)

            return parts.shows_images(render)

        probes = {"user": ([_USER], 0), "system": ([_SYSTEM, _USER], 0), "tool": (_turn(1), 2)}
        roles = frozenset(role for role, probe in probes.items() if shows(*probe))
        return roles if "user" in roles else frozenset()

    def _as_parts(self, messages: list[Json], *, with_images: bool) -> list[Json]:
        return [
            parts.as_parts(each, with_images=with_images)
            if self._only_parts
            or (self._system_in_parts and each["role"] == "system")
            or (with_images and parts.has_image(each))
            else each
            for each in messages
        ]

    def _probe(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        variables: Json | None = None,
        *,
        with_images: bool = False,
    ) -> str:
        """With the steps that are known so far. Empty if the template refuses."""
        for step in (*self._role_steps, *self._tool_steps):
            messages = step(messages)
        try:
            text: str = _compile_jinja_template(self.source).render(
                {**self._special_tokens, **(variables or {})},
                messages=self._as_parts(messages, with_images=with_images),
                tools=[_filled(_BARE_TOOL)] if tools is None else tools or None,
                add_generation_prompt=True,
            )
        except Exception:  # a template is a program, and can fail in any way
            return ""
        return text

    def _spaces_system_parts(self) -> bool:
        """vLLM gives a vision model every content as parts. Gemma 4 then ends the system prompt with a space."""
        as_text, as_parts = (
            self._probe([each, _USER]) for each in (_SYSTEM, parts.as_parts(_SYSTEM, with_images=False))
        )
        return as_parts != as_text and "".join(as_parts.split()) == "".join(as_text.split())

    def _learn_roles(self) -> None:
        if "USER" not in self._probe([_USER]):
            return
        late = {"role": "system", "content": "LATE"}
        chats = [[_SYSTEM, late, _USER], [_USER, late], [_USER, _ANSWER, late, _USER]]
        if "SYSTEM" not in self._probe([_SYSTEM, _USER]):
            self._role_steps.append(functools.partial(_system_as_user, keep_first=False))
        elif not all("LATE" in self._probe(chat) for chat in chats):
            self._role_steps.append(functools.partial(_system_as_user, keep_first=True))
        if not self._probe([_USER, _USER, _ANSWER, _ANSWER, _USER]):
            self._role_steps.append(_merge_neighbours)
        if not self._probe([_USER, _ANSWER | {"content": ""}, _USER]):
            self._role_steps.append(_fill_empty_answers)

    def _learn_calls(self) -> None:
        fixes: list[_Step] = [_short_ids, _text_arguments]
        for steps in itertools.chain.from_iterable(itertools.combinations(fixes, n) for n in range(len(fixes) + 1)):
            self._tool_steps = list(steps)
            if "ARGUMENT0" in self._probe(_turn(1)):
                break
        else:
            self._tool_steps = []
            return
        if "ARGUMENT1" not in self._probe(_turn(2)):
            self._tool_steps.insert(0, _one_call_each)
        text = self._probe(_turn(1, content="ANSWER"))
        if text.find("ANSWER") > text.find("RESULT0") >= 0:
            self._tool_steps.append(_text_before_calls)
        if not self._probe(_turn(1, content="ANSWER", thinking="THOUGHT")):
            self._tool_steps.append(_text_into_thought)

    def _learn_thought(self) -> str:
        """The field that the template reads a thought from, if any."""
        for name in (THOUGHT, "thinking", "reasoning"):
            fields = {name: "THOUGHT"}
            if any("THOUGHT" in self._probe(chat) for chat in (_turn(1, **fields), [_USER, _ANSWER | fields])):
                return name
        return ""

    def _with_thought(self, message: Json) -> Json:
        """Some clients send a thought back in tags, as part of the text."""
        if THOUGHT not in message and (tagged := _TAGGED_THOUGHT.match(message["content"])):
            message = message | {THOUGHT: tagged[1].strip(), "content": message["content"][tagged.end() :]}
        if THOUGHT in message and self._thought_field not in (THOUGHT, ""):
            return message | {self._thought_field: message[THOUGHT]}
        return message


def _turn(calls: int, **fields: str) -> list[Json]:
    ids = [f"call_with_a_long_id_{index}" for index in range(calls)]
    functions = [{"name": "probe", "arguments": {"key": f"ARGUMENT{index}"}} for index in range(calls)]
    made = [{"id": ids[index], "type": "function", "function": function} for index, function in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": each, "content": f"RESULT{index}"} for index, each in enumerate(ids)]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": made} | fields, *results]


def _filled(tool: Json) -> Json:
    function = tool["function"]
    missing = {"description": "", "parameters": _NO_PARAMETERS}
    return tool | {"function": function | {key: value for key, value in missing.items() if key not in function}}


def _system_as_user(messages: list[Json], *, keep_first: bool) -> list[Json]:
    """Later system messages keep their place: moved to the top, each new one would end the cached prefix."""
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", messages)) if keep_first else []
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]]
    return _merge_neighbours(leading) + later


def _merge_neighbours(messages: list[Json]) -> list[Json]:
    merged = []
    for role, group in itertools.groupby(messages, lambda each: "tool" if "tool_calls" in each else each["role"]):
        run = list(group)
        if role != "tool" and len(run) > 1:
            run = [run[-1] | {"content": "\n\n".join(each["content"] for each in run)}]
        merged += run
    return merged


def _fill_empty_answers(messages: list[Json]) -> list[Json]:
    def is_empty(message: Json) -> bool:
        return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)

    return [message | {"content": " "} if is_empty(message) else message for message in messages]


def _each_call(messages: list[Json], change: Callable[[Json], Json]) -> list[Json]:
    return [
        each | {"tool_calls": list(map(change, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _short_ids(messages: list[Json]) -> list[Json]:
    """An id that we made from the model's own ends with that, so the prompt has what the model wrote."""

    def short(call_id: str) -> str:
        return found[1] if (found := _SHORT_ID.search(call_id)) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    messages = _each_call(messages, lambda call: call | {"id": short(call["id"])})
    return [
        each | {"tool_call_id": short(each["tool_call_id"])} if "tool_call_id" in each else each for each in messages
    ]


def _text_arguments(messages: list[Json]) -> list[Json]:
    def as_text(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return _each_call(messages, as_text)


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Each call is followed by its result, since such templates pair them by their order."""

    def split(answer: Json, results: list[Json]) -> Iterator[Json]:
        by_id: dict[str, list[Json]] = {call["id"]: [] for call in answer["tool_calls"]}
        others: list[Json] = []
        for result in results:
            by_id.get(result.get("tool_call_id", ""), others).append(result)
        for call in answer["tool_calls"]:
            yield answer | {"tool_calls": [call]}
            yield from by_id[call["id"]][:1]
            del by_id[call["id"]][:1]
            answer = {"role": "assistant", "content": ""}
        yield from itertools.chain(*by_id.values(), others)

    runs: list[list[Json]] = []
    for message in messages:
        if runs and message["role"] == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [each for first, *rest in runs for each in (split(first, rest) if "tool_calls" in first else [first, *rest])]


def _text_before_calls(messages: list[Json]) -> list[Json]:
    """Gemma 4 takes the text of a message with calls for what the model said after their results."""
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        split.append(message)
    return split


def _text_into_thought(messages: list[Json]) -> list[Json]:
    def merged(message: Json) -> Json:
        return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}

    return [
        merged(each) if "tool_calls" in each and each["content"] and "thinking" in each else each for each in messages
    ]
