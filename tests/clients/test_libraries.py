"""Agent libraries with their default settings."""

import json

import litellm
import pytest
from langchain_core.exceptions import ContextOverflowError
from pydantic import BaseModel

from tests.clients import loops
from tests.clients.models import CONTEXT_TOKENS, call, text

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),  # the libraries keep their connections between tests
    pytest.mark.filterwarnings("ignore:Items? .* on TypedDict class"),  # pydantic, on LiteLLM's own types
]

THOUGHT = "The inventory will know."
RESULT = "7 on shelf B"
# A loop, its API, and the tool through which it asks for a structured output, if it does so by a tool.
CLIENTS = [
    (loops.agents_sdk, "responses", None),
    (loops.agents_sdk, "chat", None),
    (loops.pydantic, "responses", "final_result"),
    (loops.pydantic, "chat", "final_result"),
    (loops.pydantic, "messages", "final_result"),
    (loops.langchain, "chat", "Stock"),
    (loops.langchain, "responses", "Stock"),
    (loops.langchain, "messages", "Stock"),
    (loops.lite_llm, "chat", None),
    (loops.lite_llm, "messages", "json_tool_call"),
]

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Stock(BaseModel):
    item: str
    count: int


async def run(loop, api, model, final_answer, output_type, stream):
    """The model thinks, calls a tool, reads the result, thinks again and answers."""
    asked = []

    def stock(item: str) -> str:
        """Says how many of an item are left."""
        asked.append(item)
        return RESULT

    model.will_say(call(THOUGHT, "stock", item="bolt"), final_answer)
    output = await loop(api, model.name, stock, output_type, stream)
    first, second = model.prompts()
    assert asked == ["bolt"]
    assert all(part in first for part in (loops.INSTRUCTIONS, loops.QUESTION, stock.__doc__))
    assert RESULT in second
    return output


def drops_thoughts(loop, api, stream):
    if api == "chat":
        return loop in (loops.agents_sdk, loops.langchain)
    return (loop, api, stream) == (loops.langchain, "responses", True)


@whole_and_streamed
@pytest.mark.parametrize(("loop", "api"), [client[:2] for client in CLIENTS])
async def test_a_tool_loop_ends_in_text_without_the_thought(model, loop, api, stream):
    assert await run(loop, api, model, text("It knew.", "Seven bolts."), None, stream) == "Seven bolts."
    assert (THOUGHT not in model.prompts()[1]) == drops_thoughts(loop, api, stream)


@whole_and_streamed
@pytest.mark.parametrize(("loop", "api", "output_tool"), CLIENTS)
async def test_a_tool_loop_ends_in_an_output_that_is_held_to_its_schema(model, loop, api, output_tool, stream):
    def answer(**fields):
        return call("It knew.", output_tool, **fields) if output_tool else text("It knew.", json.dumps(fields))

    would_rather_break_it = (answer(item="bolt", count="seven"), answer(item="bolt", count=7))
    assert await run(loop, api, model, would_rather_break_it, Stock, stream) == Stock(item="bolt", count=7)


async def test_without_a_schema_the_model_says_what_it_would_rather(model):
    would_rather = (text("It knew.", '{"count": "seven"}'), text("It knew.", '{"count": 7}'))
    assert await run(loops.agents_sdk, "responses", model, would_rather, None, False) == '{"count": "seven"}'


TOO_LONG = [{"role": "user", "content": "x" * CONTEXT_TOKENS}]


@whole_and_streamed
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_litellm_recognizes_a_context_overflow(models, api, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        await litellm.acompletion(loops.litellm_model(api, "qwen3"), TOO_LONG, stream=stream)


@whole_and_streamed
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_langchain_recognizes_a_context_overflow(models, api, stream):
    chat = loops.langchain_model(api, "qwen3")
    with pytest.raises(ContextOverflowError):
        await (anext(chat.astream(TOO_LONG)) if stream else chat.ainvoke(TOO_LONG))
