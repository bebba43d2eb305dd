"""Ranks whose last layer is a draft's. Its KV at a position depends on the next token, and is written last of all.

It proposes tokens, of which some are rejected. Those leave rubbish in every attention layer. A recurrent layer
keeps the state after the accepted ones, and that at a block's end among them.
"""

import pickle

import numpy
import torch
from vllm.v1.outputs import DraftTokenIds

from tests.with_vllm import rig
from tests.with_vllm.layers import Attention


class DraftRanks(rig.Ranks):
    """With `is_late`, a block's last state is written in the request's next step, as in a pipeline's first stage."""

    lookahead, proposes, is_late = 1, 2, False

    def _init_executor(self):
        super()._init_executor()
        self._ends, self._owed, self._decoding, self.rejected = {}, {}, [], 0

    def execute_model(self, step, non_block=False):
        work = {}
        for name, count in step.num_scheduled_tokens.items():
            tables, start, end, samples = self.rig.plan_work(name, count)
            is_ahead = start >= self.rig.calls[name].request.num_tokens  # vLLM takes all drafts in flight for accepted
            work[name] = tables, None if is_ahead else start, end - start, samples
        self._output = future = rig._Later(lambda: self._run(step, work), self._queued)
        return future

    def take_draft_token_ids(self):
        return DraftTokenIds(self._decoding, [[0] * self.proposes for _ in self._decoding])

    def _run(self, step, work):
        spans, sampled = {}, []
        for name, (tables, start, count, samples) in work.items():
            call, drafts = self.rig.calls[name], len(step.scheduled_spec_decode_tokens.get(name, ()))
            start = self._ends[name] if start is None else start
            accepted = min(call.state_up_to(start + 1)[-1][1] % 4, drafts)
            self._ends[name] = end = start + count - drafts + accepted
            spans[name] = call, tables, start, end, drafts - accepted
            sampled.append([state[0] for state in call.state_up_to(end)[-1 - accepted :]] if samples else [])
            self.rejected += drafts - accepted
            call.is_verifying = bool(drafts)
            call.first_start = start if call.first_start is None else call.first_start
        self._decoding = [name for name, tokens in zip(work, sampled, strict=True) if tokens]
        outputs = [rig._output(work, sampled, self._run_rank(rank, step, spans)) for rank in self.ranks]
        return self.kv_output_aggregator.aggregate(outputs)

    def _run_rank(self, rank, step, spans):
        """In the order of vLLM's runner."""
        connector, draft = rank.connector, len(self.layers) - 1
        connector.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
        rank.begin(step)
        for span in spans.values():
            self._compute(rank, range(draft), 0, *span)
        connector.start_load_kv(None)
        result = rig.transfer_results(connector, step)
        for span in spans.values():
            self._compute(rank, [draft], self.lookahead, *span)
        connector.wait_for_save()
        connector.clear_connector_metadata()
        return result

    def _compute(self, rank, numbers, ahead, call, tables, start, end, rejected):
        states = b"".join(call.state_up_to(end + ahead)[ahead:]) + b"\xee" * 16 * rejected
        seeds = torch.from_numpy(numpy.frombuffer(states, numpy.uint8).reshape(-1, 16).copy())
        for table, group in zip(tables, rank.kv_cache_config.kv_cache_groups, strict=True):
            for number in (number for number in numbers if rig.layer_name(number) in group.layer_names):
                layer, cache = self.layers[number], rank.caches[rig.layer_name(number)].view(torch.uint8)
                own, size = seeds + 7 * number + 50 * rank.number, group.block_size
                if isinstance(layer, Attention):
                    layer.compute(cache, table, size, own, start)
                    continue
                if owed := self._owed.pop((rank, call, number), None):
                    layer.write(cache, *owed)
                layer.compute(cache, table, size, own[:end], start)
                if call.is_verifying and start < (boundary := end // size * size):
                    slot, state = table[boundary // size - 1], own[boundary - 1]
                    layer.write(cache, slot, state ^ 0xEE if self.is_late else state)
                    if self.is_late:
                        self._owed[rank, call, number] = slot, state
