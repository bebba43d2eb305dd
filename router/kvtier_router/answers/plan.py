"""From what a chat's answer may be, to the grammar that holds it to that and the rules for parsing it."""

import weakref
from dataclasses import dataclass

from kvtier.core.errors import quoted
from kvtier.core.keys import TOKEN_BYTES, unpack_tokens
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.answers.calls import CallRules
from kvtier_router.answers.formats import AnswerFormat, answer_format
from kvtier_router.answers.grammar import ANY_ARGUMENTS, AnswerGrammar, ThoughtState
from kvtier_router.request import Chat, Json, Output, Request, Tool
from kvtier_router.text.grammar_checks import Check, validate
from kvtier_router.text.grammars import enforceable, json_grammar
from kvtier_router.text.tokenizing import ModelTokenizer

_PREFIX_BYTES = 32 * TOKEN_BYTES  # more than any template writes of an answer, even in single bytes
_CONTINUED_BYTES = 4096 * TOKEN_BYTES
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NO_CALLS = CallRules({})
_FORMATS: weakref.WeakKeyDictionary[ModelTokenizer, dict[str, AnswerFormat]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True, repr=False)
class AnswerPlan:
    form: AnswerFormat | None  # without one, there is nothing to parse
    rules: CallRules
    prefix: str  # the end of the prompt, which may have begun the answer
    grammar: str = ""
    text_is_json: bool = False
    unenforced: tuple[str, ...] = ()  # the tools whose schema the grammar leaves out


def plan_answer(
    request: Request, tokenizer: ModelTokenizer, packed_prompt: bytes, check: Check = validate
) -> AnswerPlan | None:
    """None if the answer is nothing but text. `planner.py` calls this under limits."""
    chat, output = request.prompt, request.output
    if not isinstance(chat, Chat):
        return None if output.schema is None else AnswerPlan(None, _NO_CALLS, "", json_grammar(output.schema, check))
    if output.tools and not tokenizer.dialect(chat).shows_tools:
        raise invalid("tools are not supported by this model: its chat template ignores them")
    form = _format(tokenizer, with_tools=bool(chat.tools))
    tools = output.callable_tools()
    if form.is_plain and not (tools or output.schema is not None):
        return None
    tail = packed_prompt[-(_CONTINUED_BYTES if chat.continue_last else _PREFIX_BYTES) :]
    prefix = tokenizer.decode_all(unpack_tokens(tail))
    if not tools and output.schema is None:
        return AnswerPlan(form, _NO_CALLS, prefix)
    if tools and output.mode == "auto" and not form.call_field:
        raise invalid(
            "tool_choice auto needs to know how this model writes a call, and its format is unknown; force a call, "
            "or start its workers with --response-template FILE"
        )
    if not output.is_constrained or (not output.needs_grammar and (chat.continue_last or not form.calls)):
        return AnswerPlan(form, CallRules(tools, not output.parallel, output.streamed), prefix)
    if chat.continue_last:
        raise invalid("an answer that continues the last message cannot have an output format, a forced call or strict")
    return _constrained(form, output, prefix, _thought_state(form, chat, prefix), check)


def _constrained(form: AnswerFormat, output: Output, prefix: str, thought: ThoughtState, check: Check) -> AnswerPlan:
    tools, forced = output.callable_tools(), output.mode == "required"
    if tools and not form.calls:
        if not forced:
            raise invalid(
                "this model's calls cannot be held to a grammar, which `strict` and an output format need under "
                "tool_choice auto; leave those out, or force a call"
            )
        form = form.with_bare_call
    schema = None if forced else output.schema
    if not tools and schema is not None and thought == "over" and not (form.calls and form.calls.text_open):
        only_json = json_grammar(schema, check)
        return AnswerPlan(None if form.is_plain else form, _NO_CALLS, prefix, only_json, text_is_json=True)
    grammar = AnswerGrammar(form)
    answers = [] if forced else [grammar.text() if schema is None else grammar.json(enforceable(schema))]
    schemas, unenforced = _schemas(form, tools, check, forced=forced)
    many = output.parallel and not forced
    if tools:
        answers.append(grammar.calls(schemas, many=many, after_text=not forced and schema is None))
    rules = CallRules(tools, not output.parallel and not forced, output.streamed, frozenset(grammar.quoted))
    return AnswerPlan(form, rules, prefix, grammar.compile(thought, answers, check), schema is not None, unenforced)


def _schemas(
    form: AnswerFormat, tools: dict[str, Tool], check: Check, *, forced: bool
) -> tuple[dict[str, Json], tuple[str, ...]]:
    """A strict tool is held to its schema, or refused. A forced one is held to it if that can be done."""
    schemas, unenforced = dict.fromkeys(tools, ANY_ARGUMENTS), []
    for name, tool in tools.items():
        if not (tool.strict or forced):
            continue
        try:
            schema = enforceable({"type": "object", **(tool.parameters or _NO_ARGUMENTS)})
            alone = AnswerGrammar(form)
            alone.compile("over", [alone.calls({name: schema}, many=False, after_text=False)], check)
            schemas[name] = schema
        except Refusal as refusal:
            if tool.strict:
                raise invalid(f"the strict tool {quoted(name)}: {refusal.message}") from None
            unenforced.append(name)
    return schemas, tuple(unenforced)


def _thought_state(form: AnswerFormat, chat: Chat, prefix: str) -> ThoughtState:
    if not form.thought:
        return "over"
    end = prefix.rstrip()
    if end.endswith(form.thought.open):
        return "open"
    return "over" if chat.effort == "none" or end.endswith(form.thought.close) else "possible"


def _format(tokenizer: ModelTokenizer, *, with_tools: bool) -> AnswerFormat:
    template = (with_tools and tokenizer.tool_chat_template) or tokenizer.chat_template
    known = _FORMATS.get(tokenizer) or _FORMATS.setdefault(tokenizer, {})
    if template not in known:
        vocabulary = tokenizer.added_tokens, tokenizer.special_ids
        known.setdefault(template, answer_format(template, tokenizer.response_template, *vocabulary))
    return known[template]
