"""What the client sends and reads, against a mock router."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvtier import Client, RequestError, TokenLogprobs
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hel", "thought": "A greeting."}]


class Router(InferenceServicer):
    def Generate(self, request, context):
        self.request = request
        scores = [{"logprob": -1, "top": [{"token_id": 4, "logprob": -0.5}]}] * request.prompt_logprobs
        yield pb.GenerateResponse(thought="Let me ", token_ids=[1], prompt_logprobs=scores, text="x" * request.seed)
        yield pb.GenerateResponse(thought="see.", token_ids=[2])
        report = {"ignored_fields": ["later"]}
        yield pb.GenerateResponse(text="lo", finish_reason=pb.FINISH_REASON_STOP, prompt_tokens=2, cache=report)


@pytest.fixture(scope="module")
def served():
    with ThreadPoolExecutor(1) as threads:
        server, router = grpc.server(threads), Router()
        add_InferenceServicer_to_server(router, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with Client(f"127.0.0.1:{port}", timeout_s=60) as client:
            yield client, router
        server.stop(None).wait()


def test_options_reach_their_fields_and_the_answer_has_its_thought_and_scores(served):
    client, router = served
    sampling = {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2, "min_p": 0.1, "min_tokens": 3}
    sampling |= {"logit_bias": {5: -100}, "stop_token_ids": [6, 7]}
    chat = {"reasoning_effort": "none", "continue_final_message": True}
    answer = client.generate(CHAT, prompt_logprobs=True, top_p=0, **sampling, **chat)
    wanted = pb.GenerateRequest(chat={"messages": CHAT, **chat}, sampling=sampling, prompt_logprobs=True, top_p=0)
    assert router.request == wanted
    assert (answer.thought, answer.text, answer.cache.ignored_fields) == ("Let me see.", "lo", ["later"])
    assert answer.prompt_logprobs == [TokenLogprobs(logprob=-1, top={4: -0.5})]


def test_options_that_are_off_leave_a_text_prompt_alone(served):
    client, router = served
    answer = client.generate("Hi", reasoning_effort=None, continue_final_message=False, logit_bias=None)
    assert (router.request.prompt, answer.prompt_logprobs) == ("Hi", [])


def test_a_response_may_be_as_large_as_the_most_prompt_logprobs(served):
    assert len(served[0].generate("Hi", seed=13 << 20).text) > 13 << 20


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "low"}, {"logit_bias": {"a": 1}}, {"logit_bias": [1]}, {"stop_token_ids": [-1]}]
)
def test_a_bad_option_is_refused_by_name(served, options):
    with pytest.raises(RequestError, match=f"INVALID_ARGUMENT: {next(iter(options))} "):
        served[0].generate("Hi", **options)
