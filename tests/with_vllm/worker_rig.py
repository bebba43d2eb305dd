"""vLLM's real engine core with a worker's scheduler. Its ranks obey the masks, and the test plays the worker."""

import contextlib
import itertools
import os
import socket
import time
from concurrent.futures import Future
from unittest import mock

import numpy as np
from vllm.sampling_params import StructuredOutputsParams

from kvtier.core.blocks import Owner
from kvtier.core.keys import Scope
from kvtier.runtime.link import Link
from kvtier_workers import messages as m
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.scheduler.grammars import PLACEHOLDER
from tests import tiny
from tests.with_vllm.rig import BLOCK, Ranks, make_config, running

SLOTS, PLACES = 24, 4
_STEP_S = 0.005
_NUMBERS = map(str, itertools.count())


class MaskedRanks(Ranks):
    """A constrained request gets the lowest token that its mask allows."""

    def execute_model(self, step, non_block=False):
        """Without async scheduling, vLLM samples in a call of its own only if this gives no output."""
        output = super().execute_model(step, non_block)
        if self.scheduler_config.async_scheduling or not step.total_num_scheduled_tokens:
            return output
        (nothing := Future()).set_result(None)
        return nothing

    def take_draft_token_ids(self):
        return None

    def sample_tokens(self, grammar_output, non_block=False):
        if grammar_output:
            names, rows = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            for name, row in zip(names, rows[:: len(rows) // len(names)], strict=True):
                call = self.rig.calls[name]
                token = int(np.unpackbits(row.view(np.uint8), bitorder="little").argmax())
                call.forced[call.request.num_tokens] = token
        output = super().sample_tokens(grammar_output, non_block)
        return output if non_block else output.result()


class StepClock:
    """The fair scheduler's, so that whose turn it is depends on steps alone."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        self.now += 1e-6
        return self.now

    time = monotonic


CLOCK = StepClock()


class Worker:
    def __init__(self, rig, link):
        self.rig, self._link, self._heard = rig, link, []
        link.send(m.Attach(0))

    def add(self, tenant, prompt, new_tokens=2, grammar="", cache=None, **options):
        ticket, root = next(_NUMBERS), Scope(b"model", BLOCK, tenant.encode(), "").root()
        params = m.CacheParams(root, Owner(tenant, ""), time.monotonic(), time.time(), **cache or {})
        self.send(vm.Ticket(ticket, params))
        extra_args = {"kv_transfer_params": {vm.TICKET: ticket}, vm.CALLER: tenant, vm.GRAMMAR: grammar}
        if grammar:
            options["structured_outputs"] = StructuredOutputsParams(grammar=PLACEHOLDER)
            options["structured_outputs"]._backend = "guidance"
            options["stop_token_ids"] = [*options.get("stop_token_ids", []), tiny.EOS]
        call = self.rig.add(prompt, new_tokens, root.hex(), extra_args=extra_args, **options)
        call.ticket, call.request.arrival_time = ticket, CLOCK.time()
        self.heard(m.Ping)
        return call

    def send(self, message):
        self._link.send(message)

    def heard(self, kind):
        self._heard += self._link.receive(0)
        return [message for message in self._heard if isinstance(message, kind)]


@contextlib.contextmanager
def running_worker(model, folder, is_async, slots=SLOTS, ranks=None, **arguments):
    path = f"\0kvtier-worker-{os.getpid()}-{next(_NUMBERS)}"
    settings = {"data_dir": str(folder), "block_size": BLOCK, "load_policy": "always"}
    link = {vm.WORKER_KEY: {"settings": settings, "socket": path, "host_pool": str(folder / "host")}}
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}} if not (is_async or ranks) else {}
    shape = {"max_num_seqs": PLACES, "max_model_len": SLOTS * BLOCK, "skip_tokenizer_init": False}
    config = make_config(model, link, slots, async_scheduling=is_async, **shape, **drafts, **arguments)
    config.scheduler_config.scheduler_cls = vm.WORKER_SCHEDULERS[is_async]
    with (
        mock.patch("kvtier_workers.vllm.scheduler.fair.time", CLOCK),
        socket.create_server(path, family=socket.AF_UNIX) as listener,
        running(config, kind=MaskedRanks, **ranks or {}) as rig,
    ):
        worker = Worker(rig, Link(listener.accept()[0].detach(), vm.FromScheduler))
        meters = rig.scheduler.connector.scheduler_half._meters
        step, measure = rig.step, meters.add_step

        def step_and_hear():
            step()
            CLOCK.now += _STEP_S
            worker.heard(m.Ping)  # or the link would fill up

        rig.step, meters.add_step = step_and_hear, lambda seconds, spans: measure(_STEP_S, spans)
        yield worker
