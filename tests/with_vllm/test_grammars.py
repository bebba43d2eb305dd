"""Our grammar in the place of vLLM's, driven by its real manager of structured output."""

import numpy as np
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvtier_workers.vllm.scheduler.grammars import GRAMMAR, PLACEHOLDER, WorkerGrammars
from tests import tiny
from tests.waiting import wait_for
from tests.with_vllm.rig import make_config

A, B, STOP = map(tiny.byte_tokenizer().token_to_id, "ab.")


def test_vllm_gets_our_masks_can_take_a_draft_back_and_hears_of_a_dead_end(tiny_model):
    config = make_config(tiny_model, {}, skip_tokenizer_init=False)
    manager, grammars = StructuredOutputManager(config), WorkerGrammars(config.model_config)
    structured = StructuredOutputsParams(grammar=PLACEHOLDER)
    structured._backend = "guidance"
    extra_args = {GRAMMAR: 'start: <[256]> "a" | "b."'}
    params = SamplingParams(structured_outputs=structured, stop_token_ids=[STOP], extra_args=extra_args)
    params.update_from_generation_config({}, tiny.EOS)
    request = Request("r", [1], params, None)
    manager.grammar_init(request)
    grammars.install(request)
    grammar = wait_for(lambda: request.structured_output_request.grammar)

    def allowed():
        (row,) = manager.grammar_bitmask({"r": request}, ["r"], {})
        return np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist()

    assert allowed() == [B, 256]
    assert grammar.validate_tokens([256, B]) == grammar.validate_tokens([256, -1]) == [256]
    assert grammar.accept_tokens("r", [256, A]) and allowed() == [STOP, tiny.EOS]
    assert grammar.accept_tokens("r", [STOP]) and grammar.is_terminated()
    grammar.rollback(3)
    assert allowed() == [B, 256]
    assert grammar.accept_tokens("r", [B]) and allowed()
    assert not grammar.accept_tokens("r", [A])
