"""A chat's thought over gRPC, with the Python client and `kvtier generate`."""

import asyncio

import grpc
import pytest

from kvtier import AsyncClient, RequestError
from kvtier_router.frontends.grpc_api import GrpcApi
from kvtier_router.pipeline import Pipeline
from kvtier_router.tenancy.tenants import Tenants
from kvtier_tools.cli.generate import generate
from tests.router.answers.families import FAMILIES
from tests.router.answers.scripted import ScriptedWorker
from tests.router.frontends.scripted_http import HELLO
from tests.router.mock_worker import serving_fleet


@pytest.fixture
async def served():
    worker = ScriptedWorker(FAMILIES["qwen3"])
    worker.script = "<think>\nHm.\n</think>\n\nHi!"
    async with serving_fleet(worker) as fleet:
        server = grpc.aio.server()
        GrpcApi(Tenants(None, bytes(32)), Pipeline(fleet)).add_to(server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        yield address, worker
        await server.stop(None)


async def test_a_chats_thought_is_apart_from_its_text_and_a_prompts_is_not(served):
    address, worker = served
    async with AsyncClient(address) as client:
        answer = await client.generate(HELLO)
        assert (answer.thought, answer.text) == ("Hm.", "Hi!")
        assert (await client.generate("Hello")).text == worker.script
        await client.generate(HELLO, reasoning_effort="none")
        assert worker.prompt.endswith("</think>\n\n")
        await client.generate(
            [*HELLO, {"role": "assistant", "content": "It", "thought": "So."}], continue_final_message=True
        )
        assert worker.prompt.endswith("<think>\nSo.\n</think>\n\nIt")
        with pytest.raises(RequestError, match="reasoning_effort is 'much'"):
            await client.generate(HELLO, reasoning_effort="much")


async def test_the_command_writes_a_thought_to_stderr(served, capsys):
    await asyncio.to_thread(generate, "Hello", chat=True, router=served[0])
    output = capsys.readouterr()
    assert output.out == "Hi!\n" and output.err.startswith("Hm.\n\n[")
