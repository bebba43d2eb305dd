"""A tool loop in each library, as its own documentation would write it. Each returns the final output."""

import json

import agents
import litellm
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

INSTRUCTIONS = "Answer from the inventory."
QUESTION = "How many bolts are left?"


async def agents_sdk(api, name, tool, output_type, stream):
    model = name if api == "responses" else agents.OpenAIChatCompletionsModel(name, openai.AsyncOpenAI())
    tools = [agents.function_tool(tool)]
    agent = agents.Agent(name="clerk", instructions=INSTRUCTIONS, model=model, tools=tools, output_type=output_type)
    if not stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    kinds = [event.data.type async for event in result.stream_events() if event.type == "raw_response_event"]
    assert "response.output_text.delta" in kinds
    return result.final_output


async def pydantic(api, name, tool, output_type, stream):
    provider = {"responses": "openai", "chat": "openai-chat", "messages": "anthropic"}[api]
    agent = pydantic_ai.Agent(
        f"{provider}:{name}", instructions=INSTRUCTIONS, tools=[tool], output_type=output_type or str
    )
    if not stream:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


def langchain_model(api, name):
    if api == "messages":
        return ChatAnthropic(model=name)
    return ChatOpenAI(model=name, use_responses_api=True) if api == "responses" else ChatOpenAI(model=name)


async def langchain(api, name, tool, output_type, stream):
    agent = create_agent(langchain_model(api, name), [tool], system_prompt=INSTRUCTIONS, response_format=output_type)
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    if stream:
        events = agent.astream(question, stream_mode=["messages", "values"])
        state = [value async for mode, value in events if mode == "values"][-1]
    else:
        state = await agent.ainvoke(question)
    return state["structured_response"] if output_type else state["messages"][-1].text


def litellm_model(api, name):
    return f"anthropic/{name}" if api == "messages" else f"openai/{name}"


async def lite_llm(api, name, tool, output_type, stream):
    """LiteLLM leaves the loop to its caller. On `messages` a format forces the answer, so it is asked for last."""
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]

    async def ask(**options):
        tools = [{"type": "function", "function": function}]
        answer = await litellm.acompletion(litellm_model(api, name), messages, tools=tools, stream=stream, **options)
        if stream:
            answer = litellm.stream_chunk_builder([chunk async for chunk in answer])
        messages.append(answer.choices[0].message)
        return messages[-1]

    for call in (await ask()).tool_calls:
        result = tool(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
    content = (await ask(response_format=output_type)).content
    return output_type.model_validate_json(content) if output_type else content
