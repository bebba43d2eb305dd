"""The rig's ranks as pipeline stages and with MLA, its core as several replicas, and traffic that strains them."""

import contextlib
import copy
import random
from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests import tiny
from tests.with_vllm import rig as base
from tests.with_vllm.layers import BLOCK, Attention


@dataclass(frozen=True)
class Latent(Attention):
    """MLA, or the indexer of sparse attention: all ranks of a stage compute the same KV."""

    def describe(self, config):
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": self.head_size, "dtype": torch.float32}
        spec = specs.MLAAttentionSpec(**shape, max_tp_shards=1)
        return spec if hasattr(specs, "FullAttentionSpec") else managers.FullAttentionManager.layer_config(spec)


class _Rank(base.Rank):
    def compute(self, request_id, states, tables, start):
        seeds = torch.frombuffer(bytearray(b"".join(states)), dtype=torch.uint8).reshape(-1, 16)
        for table, group in zip(tables, self.kv_cache_config.kv_cache_groups, strict=True):
            for name in group.layer_names:
                layer = self._layers[number := int(name.split(".")[2])]
                own = seeds + 7 * number + (0 if isinstance(layer, Latent) else 50 * self.number)
                block = getattr(group, "kv_cache_spec", group).block_size
                layer.compute(self.caches[name].view(torch.uint8), table, block, own, start)


class Stages(base.Ranks):
    """The first stage runs a step at once, and the later ones only when its output is asked for.

    So they are as many steps behind as vLLM has in flight.
    """

    supports_pp = True

    def _init_executor(self):
        super()._init_executor()
        self.count, self.width = self.parallel_config.world_size, self.parallel_config.tensor_parallel_size

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        match method:
            case "get_kv_cache_spec" | "get_kv_cache_layer_configs":
                layers, stages = list(self.describe_layers().items()), self.count // self.width
                cuts = [-(-len(layers) * stage // stages) for stage in range(stages + 1)]
                return [dict(layers[cuts[n // self.width] : cuts[n // self.width + 1]]) for n in range(self.count)]
            case "initialize_from_config":
                self.ranks = [_Rank(self.vllm_config, n, one, self.apart, self.layers) for n, one in enumerate(args[0])]
                for rank in self.ranks:
                    self.register(rank)
                return []
            case "get_kv_connector_handshake_metadata":
                facts = [(rank.number, rank.connector.get_handshake_metadata()) for rank in self.ranks]
                return [None if one is None else {divmod(number, self.width): one} for number, one in facts]
        return super().collective_rpc(method, timeout, args, kwargs, non_block)

    def execute_model(self, step, non_block=False):
        work = {name: self.rig.plan_work(name, count) for name, count in step.num_scheduled_tokens.items()}
        first = [self._run_rank(rank, step, work) for rank in self.ranks[: self.width]]

        def finish():
            later = [self._run_rank(rank, step, work) for rank in self.ranks[self.width :]]
            return self.kv_output_aggregator.aggregate(first + later, self.count - self.width)

        self._output = base._Later(finish, self._queued)
        return self._output


def replica_config(config, index):
    """What vLLM makes of its config in the process of a replica."""
    config = copy.deepcopy(config)
    parallel = config.parallel_config
    parallel.data_parallel_index = parallel.data_parallel_rank_local = index
    config.kv_transfer_config.engine_id += f"_dp{index}"
    if config.model_config.is_moe:
        parallel.data_parallel_rank = index
    else:
        parallel.reconfigure_for_independent_dp_rank()
    return config


@contextlib.contextmanager
def running_replicas(config, **ranks):
    """They stop in the order that they started, so the one that started the tiers is not the last."""
    count, stacks = config.parallel_config.data_parallel_size, []
    try:
        rigs = []
        for index in range(count):
            stacks.append(stack := contextlib.ExitStack())
            own = replica_config(config, index) if count > 1 else config
            rigs.append(stack.enter_context(base.running(own, kind=Stages, **ranks)))
        yield rigs
    finally:
        for stack in stacks:
            stack.close()


def settle_all(rigs):
    def step_others():
        for rig in rigs[1:]:
            rig.step()
        return not any(rig.busy for rig in rigs)

    rigs[0].until(step_others)
    for rig in rigs:
        rig.settle()


def strain(rigs, seed, requests=40):
    """Overlapping prompts, too many for the pools, of which some are aborted. Returns their calls."""
    chance, documents = random.Random(seed), [tiny.random_tokens(150, number) for number in range(6)]
    calls = []
    for rig in rigs:
        rig.late_share = 0.3
    for number in range(requests):
        rig = chance.choice(rigs)
        prompt = chance.choice(documents)[: chance.randrange(1, 150)] + [number] * chance.randrange(20)
        calls.append((rig, rig.add(prompt, new_tokens=chance.randrange(1, 60))))
        for _ in range(chance.randrange(16)):
            chance.choice(rigs).step()
        if chance.random() < 0.25:
            rig, call = chance.choice(calls[-4:])
            rig.core.abort_requests([call.request.request_id])
    settle_all(rigs)
    calls = [call for _, call in calls]
    assert {call.request.status.name for call in calls} == {"FINISHED_LENGTH_CAPPED", "FINISHED_ABORTED"}
    return calls


def damage(folder, call, depth):
    """Spoil the stored block at that depth of a call's prompt."""
    state = call.states[depth * BLOCK + 2]
    files = {file: file.read_bytes() for file in folder.rglob("data.mdb")}
    assert any(state in content for content in files.values())
    for file, content in files.items():
        file.write_bytes(content.replace(state, bytes(16)))
