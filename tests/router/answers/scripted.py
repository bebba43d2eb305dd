"""The real HTTP application and pipeline on loopback, before a worker that says what a test writes."""

import contextlib
import functools
import json

import grpc

from kvtier.core.keys import unpack_tokens
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.pipeline import Pipeline
from kvtier_workers.bridge.grammar import Grammars
from tests.router.answers.families import FAMILIES
from tests.router.frontends.scripted_http import serving
from tests.router.mock_worker import MockWorker, serving_fleet


@functools.cache
def _grammars(family):
    return Grammars(family.files.tokenizer_json, family.vocabulary.get_vocab_size())


def allows(family, grammar, text):
    """Whether an engine would let the model say this whole answer, and then end."""
    state = _grammars(family).compile(grammar, family.end_ids[:1])
    for token in [*family.ids(text), family.end_ids[0]]:
        if not state.allowed()[token]:
            return False
        state.consume(token)
    return True


class ScriptedWorker(MockWorker):
    """It says `script`, a text or token ids, and then an end token. It refuses a script that the grammar forbids."""

    def __init__(self, family, context_tokens=20_000, **files):
        size = family.vocabulary.get_vocab_size()
        super().__init__(device_tokens=context_tokens, context_tokens=context_tokens, vocab_size=size)
        self.family, self.script = family, "Hi!"
        self.files = pb.GetTokenizerResponse(**files)
        self.files.MergeFrom(family.files)

    @property
    def prompt(self):
        return self.family.vocabulary.decode(unpack_tokens(self.requests[-1].token_ids), skip_special_tokens=False)

    async def GetTokenizer(self, request, context):
        return self.files

    async def Generate(self, request, context):
        self.requests.append(request)
        family = self.family
        tokens = family.ids(self.script) if isinstance(self.script, str) else list(self.script)
        if not tokens or tokens[-1] not in family.end_ids:
            tokens.append(family.end_ids[0])
        if request.grammar and not allows(family, request.grammar, family.vocabulary.decode(tokens[:-1], False)):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the grammar forbids the script")
        for sent, token in enumerate(tokens[: request.max_tokens]):
            if gate := self.fault(request, sent):
                await gate.wait()
            response = pb.WorkerGenerateResponse(token_id=token)
            if not sent:
                response.cache.request_id, response.cache.worker = request.request_id, self.worker
            if sent + 1 == len(tokens):
                response.finish_reason = inference.FINISH_REASON_STOP
            elif sent + 1 == request.max_tokens:
                response.finish_reason = inference.FINISH_REASON_LENGTH
            await context.write(response)


@contextlib.asynccontextmanager
async def serving_family(folder, family, **options):
    worker = ScriptedWorker(FAMILIES[family] if isinstance(family, str) else family, **options)
    async with serving_fleet(worker) as fleet, serving(folder, Pipeline(fleet)) as served:
        served.worker = worker
        yield served


def events_of(response):
    return [json.loads(line[6:]) for line in response.text_body.splitlines() if line.startswith("data: {")]
