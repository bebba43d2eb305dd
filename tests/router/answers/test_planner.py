import asyncio
import threading

import pytest
from grpc import StatusCode

from kvtier.core.sampling import Sampling
from kvtier.runtime import killable
from kvtier.runtime.killable import KillableProcess
from kvtier.runtime.refusal import Refusal
from kvtier_router.answers import planner
from kvtier_router.answers.plan import plan_answer
from kvtier_router.answers.planner import plan_fairly
from kvtier_router.request import Chat, Output, Request, Tool
from kvtier_router.text import grammar_checks
from kvtier_router.text.pools import FairChildren
from tests.router.answers.families import FAMILIES

TOKENIZER = FAMILIES["qwen3"].tokenizer
ENDLESS = {"type": "integer", "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}


def asking(**output):
    output = Output(**output)
    chat = Chat([{"role": "user", "content": "Hello"}], [tool.for_template() for tool in output.tools])
    return Request("", chat, Sampling(1), [], "", output=output)


def tool(name, schema, *, strict):
    return Tool(name, None, {"type": "object", "properties": {"a": schema}}, strict)


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that reach a child."""
    grammars, real = [], KillableProcess.call

    def record(self, function, grammar, **limits):
        assert threading.current_thread().name.startswith("grammar")
        grammars.append(grammar)
        return real(self, function, grammar, **limits)

    monkeypatch.setattr(KillableProcess, "call", record)
    monkeypatch.setattr(planner, "_CHECKS", grammar_checks.GrammarChecks())
    return grammars


async def test_a_tenants_grammar_is_compiled_once_and_for_no_other_tenant(compiled):
    request = asking(tools=(tool("f", {"type": "integer", "multipleOf": 3600}, strict=True),))
    plans = await asyncio.gather(*(plan_fairly("a", request, TOKENIZER, b"") for _ in range(5)))
    assert plans == [plan_answer(request, TOKENIZER, b"")] * 5
    assert len(compiled) == 2  # the tool alone, and the whole answer
    await plan_fairly("b", request, TOKENIZER, b"")
    assert len(compiled) == 4


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"schema": ENDLESS}, "compiling it .*multipleOf"),
        ({"tools": (tool("f", ENDLESS, strict=True),)}, "the strict tool 'f': .*compiling it"),
    ],
)
async def test_a_schema_that_would_hang_a_worker_is_refused_and_remembered(monkeypatch, compiled, output, cause):
    monkeypatch.setattr(grammar_checks, "_CPU_S", 0.1)
    for _ in range(2):
        with pytest.raises(Refusal, match=cause):
            await plan_fairly("a", asking(**output), TOKENIZER, b"")
    assert len(compiled) == 1


@pytest.mark.usefixtures("compiled")
async def test_a_forced_tool_whose_schema_is_too_slow_gets_free_arguments(monkeypatch):
    monkeypatch.setattr(grammar_checks, "_CPU_S", 0.1)
    plan = await plan_fairly("a", asking(tools=(tool("f", ENDLESS, strict=False),), mode="required"), TOKENIZER, b"")
    assert plan.unenforced == ("f",)


async def test_slow_schemas_delay_no_other_tenant_and_are_dropped_with_their_callers(compiled):
    schemas = [ENDLESS | {"minimum": number} for number in range(10)]
    noisy = [asyncio.create_task(plan_fairly("a", asking(schema=each), TOKENIZER, b"")) for each in schemas]
    while not compiled:
        await asyncio.sleep(0.01)
    assert await plan_fairly("b", asking(schema={"type": "null"}), TOKENIZER, b"")
    assert sum(task.done() for task in noisy) < 3
    for task in noisy:
        task.cancel()
    await asyncio.wait(noisy)
    before = len(compiled)
    assert await plan_fairly("a", asking(schema={"type": "null"}), TOKENIZER, b"")
    assert len(compiled) == before + 1


async def test_many_tools_have_one_deadline_together(monkeypatch):
    monkeypatch.setattr(planner, "_WRITING_CPU_S", 0.01)
    tools = tuple(tool(f"f{number}", {"const": number}, strict=True) for number in range(5000))
    with pytest.raises(Refusal, match="too large together"):
        await plan_fairly("a", asking(tools=tools), TOKENIZER, b"")


async def test_checked_tools_that_are_slow_to_write_wait_for_no_child(monkeypatch):
    request = asking(tools=(tool("f", {"type": "integer"}, strict=True),))
    plan = await plan_fairly("a", request, TOKENIZER, b"")
    monkeypatch.setattr(planner, "_THREAD_CPU_S", -1)
    monkeypatch.setattr(planner, "_CHILDREN", None)
    assert await plan_fairly("a", request, TOKENIZER, b"") == plan


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    ("module", "limit", "value", "code"),
    [
        (planner, "_COMPILING_S", -1, StatusCode.RESOURCE_EXHAUSTED),
        (killable, "_WALL_PER_CPU", 0.005, StatusCode.UNAVAILABLE),
    ],
)
async def test_a_busy_machine_gives_no_verdict_on_a_schema(monkeypatch, module, limit, value, code):
    request = asking(tools=(tool("f", {"type": "integer"}, strict=True),))
    monkeypatch.setattr(planner, "_CHILDREN", FairChildren("grammar", 1, grammar_checks.MEMORY_BYTES))
    with monkeypatch.context() as busy:
        busy.setattr(module, limit, value)
        with pytest.raises(Refusal) as refused:
            await plan_fairly("a", request, TOKENIZER, b"")
    assert refused.value.code == code and refused.value.retry_after_s
    assert await plan_fairly("a", request, TOKENIZER, b"")
