"""vLLM's real engine core and scheduler, over ranks that need no GPU.

The ranks have vLLM's own KV tensors and real connector halves. Their model writes, for each token, KV that depends on
all that came before it, and checks the whole context at every step. So one wrong byte from any tier fails the test.
"""

import contextlib
import copy
import hashlib
import inspect
import itertools
import pickle
import random
import time
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
from vllm import platforms
from vllm.config import DeviceConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import kv_connector as runner
from vllm.v1.worker.utils import allocate_kv_cache

from tests.with_vllm.layers import BLOCK, PLAIN
from tests.with_vllm.lockstep import link as lockstep

CAN_POLL = hasattr(runner.ActiveKVConnector, "poll")


def layer_name(number):
    return f"model.layers.{number}.self_attn.attn"


class Rank:
    def __init__(self, config, number, kv_cache_config, apart, layers):
        self._layers = layers
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = self.number = number
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        if apart:
            self.caches = {name: cache.clone() for name, cache in self.caches.items()}
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
        self.config, self.kv_cache_config = config, kv_cache_config

    def begin(self, step):
        """What vLLM's runner does before a step."""
        self._checkpoints = getattr(step, "mamba_prefill_checkpoints", None) or {}
        for pair in step.kv_cache_block_copies or ():
            pages = {name: cache[pair.src_block_id].clone() for name, cache in self.caches.items()}
            for name, cache in self.caches.items():
                cache[pair.dst_block_id] = pages[name]

    def compute(self, request_id, states, tables, start):
        """Check the KV of the tokens before `start`, and write that of the others."""
        seeds = torch.from_numpy(numpy.frombuffer(b"".join(states), numpy.uint8).reshape(-1, 16).copy())
        for index, group in enumerate(self.kv_cache_config.kv_cache_groups):
            for name in group.layer_names:
                number, cache = int(name.split(".")[2]), self.caches[name].view(torch.uint8)
                layer, own = self._layers[number], seeds + 7 * number + 50 * self.number
                layer.compute(cache, tables[index], getattr(group, "kv_cache_spec", group).block_size, own, start)
                if checkpoint := self._checkpoints.get(index, {}).get(request_id):
                    layer.write(cache, checkpoint[1], own[start + checkpoint[0] - 1])


class Ranks(Executor):
    """A step runs when its output is asked for, so that with async scheduling the next is planned before it.

    With `apart`, each layer has a storage of its own, as on CUDA.
    """

    layout, layers, backend, weights, apart = "LBNHC", PLAIN, "SOME_ATTN", None, False

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def _init_executor(self):
        self.count = self.parallel_config.tensor_parallel_size
        self.rig, self.ranks, self._queued = None, [], []
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: self.backend))
        names = map(layer_name, range(len(self.layers)))
        self.vllm_config.compilation_config.static_forward_context.update(dict.fromkeys(names, layer))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        match method:
            case "get_kv_cache_spec" | "get_kv_cache_layer_configs":
                return [self.describe_layers() for _ in range(self.count)]
            case "get_supported_kv_cache_layouts":
                return [[self.layout]] * self.count
            case "determine_available_memory":
                return [1 << 26] * self.count
            case "initialize_from_config":
                self.ranks = [
                    Rank(self.vllm_config, number, one, self.apart, self.layers) for number, one in enumerate(args[0])
                ]
                for rank in self.ranks:
                    self.register(rank)
            case "get_kv_connector_handshake_metadata":
                return [{(0, rank.number): rank.connector.get_handshake_metadata()} for rank in self.ranks]
        return []

    def describe_layers(self):
        return {layer_name(number): layer.describe(self.vllm_config) for number, layer in enumerate(self.layers)}

    def register(self, rank):
        rank.connector.register_kv_caches(rank.caches)

    def take_draft_token_ids(self):
        return None

    def check_health(self):
        pass

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def execute_model(self, step, non_block=False):
        work = {name: self.rig.plan_work(name, count) for name, count in step.num_scheduled_tokens.items()}
        self._output = future = _Later(lambda: self._run(step, work), self._queued)
        return future

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def _run(self, step, work):
        return self.kv_output_aggregator.aggregate([self._run_rank(rank, step, work) for rank in self.ranks])

    def _run_rank(self, rank, step, work):
        connector = rank.connector
        connector.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
        rank.begin(step)
        sampled = [self.rig.compute(rank, name, *one) for name, one in work.items()]
        connector.start_load_kv(None)
        connector.wait_for_save()
        result = transfer_results(connector, step)
        connector.clear_connector_metadata()
        return _output(work, sampled, result)


def transfer_results(connector, step):
    transfers = connector.get_transfer_results(step.finished_req_ids)
    return KVConnectorOutput(
        finished_sending=transfers.finished_sending,
        finished_recving=transfers.finished_recving,
        failed_recving=transfers.failed_recving,
        invalid_block_ids=connector.get_block_ids_with_load_errors(),
        kv_connector_worker_meta=connector.build_connector_worker_meta(),
    )


class GpuRanks(Ranks):
    """As on CUDA: vLLM's own runner code calls the connector, a step is launched at once, and its output comes later.

    `while_running` is called between the two, when a GPU would be at work.
    """

    apart = True
    while_running = staticmethod(lambda: None)

    def register(self, rank):
        arguments = [rank.config, rank.kv_cache_config, rank.caches, None]
        if "kv_cache_config" not in inspect.signature(runner.ActiveKVConnector).parameters:  # 0.35
            arguments = [rank.config, rank.caches]
        with mock.patch.object(runner, "get_kv_transfer_group", return_value=rank.connector):
            rank.runner = runner.ActiveKVConnector(*arguments)

    def execute_model(self, step, non_block=False):
        work = {name: self.rig.plan_work(name, count) for name, count in step.num_scheduled_tokens.items()}
        with mock.patch.object(runner, "set_forward_context"), mock.patch.object(runner, "get_forward_context"):
            launched = [self._launch(rank, step, work) for rank in self.ranks]
        self._output = future = _Later(lambda: self._collect(launched), self._queued)
        return future

    def _launch(self, rank, step, work):
        if not work:
            return rank.runner.no_forward(step), None
        rank.runner.pre_forward(step)
        rank.begin(step)
        sampled = [self.rig.compute(rank, name, *one) for name, one in work.items()]
        take = rank.runner.transfer_results_taker()
        return _output(work, sampled, rank.runner.post_forward(step.finished_req_ids)), take

    def _collect(self, launched):
        self.while_running()
        for output, take in launched:
            if take:
                take(output)
        outputs = [output for output, _ in launched]
        return outputs[0] if len(outputs) == 1 else self.kv_output_aggregator.aggregate(outputs)


def _output(work, sampled, result):
    fields = {"req_ids": list(work), "sampled_token_ids": sampled, "kv_connector_output": result}
    if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(work)}
    return ModelRunnerOutput(**fields)


class _Later(Future):
    def __init__(self, run, queued):
        super().__init__()
        self._run, self._queued = run, queued
        queued.append(self)

    def done(self):
        return True

    def result(self, timeout=None):
        while self in self._queued:
            first = self._queued.pop(0)
            first.set_result(first._run())
        return super().result()


class Call:
    """`computed` counts the tokens that went through the model, again after a preemption."""

    def __init__(self, request, inputs, weights):
        self.request, self.inputs = request, inputs
        self.prompt_tokens = len(inputs)
        self.states, self.first_start, self.computed = [weights], None, 0
        self.forced = {}  # tokens by position, from a grammar

    @property
    def done(self):
        return self.request.is_finished()

    @property
    def tokens(self):
        return list(self.request.output_token_ids)

    def state_up_to(self, end):
        while len(self.states) <= end:
            position = len(self.states) - 1
            item = self.inputs[position] if position < self.prompt_tokens else self.states[-1][0]
            self.states.append(hashlib.blake2b(self.states[-1] + repr(item).encode(), digest_size=16).digest())
        return self.states[1 : end + 1]


def make_config(model, extra_config, slots=32, role="kv_both", **arguments):
    transfer = KVTransferConfig(
        kv_connector="KVTierConnector",
        kv_connector_module_path="kvtier_workers.vllm",
        kv_role=role,
        kv_connector_extra_config=extra_config,
    )
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 256,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
        "async_scheduling": False,
        "distributed_executor_backend": Ranks,
    }
    fixed = {"block_size": BLOCK, "num_gpu_blocks_override": slots + 1, "kv_transfer_config": transfer}
    with (
        mock.patch("vllm.engine.arg_utils.DeviceConfig", return_value=DeviceConfig(device="cpu")),
        mock.patch.object(type(platforms.current_platform), "support_hybrid_kv_cache", return_value=True),
    ):
        return EngineArgs(model=str(model), **fixed, **defaults | arguments).create_engine_config()


class Rig:
    def __init__(self, config, kind=Ranks, **ranks):
        self.core = EngineCore(config, type("Ranks", (kind,), ranks), False)
        self.core.model_executor.rig = self
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.calls = {}
        self.late_share, self._chance = 0.0, random.Random(0)  # of the steps, in which the tiers are not heard
        self._ids = map(str, itertools.count())

    def add(self, tokens, new_tokens=2, salt=None, lora=None, lora_weights="", images=(), extra_args=None, **options):
        """`images` lists (name, offset, length, content). The model sees the content, and the connector the name."""
        inputs, features = list(tokens), []
        for name, offset, length, content in images:
            inputs[offset : offset + length] = [content] * length
            features.append(MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length)))
        priority = options.pop("priority", 0)
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, extra_args=extra_args, **options)
        more = {
            "priority": priority,
            "cache_salt": salt,
            "lora_request": lora,
            "block_hasher": self.core.request_block_hasher,
        }
        request = Request(next(self._ids), list(tokens), params, None, mm_features=features, **more)
        weights = f"{self.core.model_executor.weights} {lora_weights}".encode()
        call = self.calls[request.request_id] = Call(request, inputs, weights)
        if request.use_structured_output:  # as the thread that takes requests in does
            self.core.structured_output_manager.grammar_init(request)
        self.core.add_request(request)
        return call

    def run(self, tokens, **options):
        """Returns how many tokens of the prompt were cached."""
        call = self.add(tokens, **options)
        self.settle()
        assert len(call.tokens) == call.request.max_tokens
        return call.first_start

    def step(self):
        with lockstep.step(is_late=self._chance.random() < self.late_share):
            if self.busy:
                self.core.post_step(self.core.step_fn()[1])

    @property
    def busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def until(self, condition):
        deadline = time.monotonic() + lockstep.PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, "it did not happen"
            self.step()
            time.sleep(0.0005)

    def settle(self):
        self.until(lambda: not self.busy)
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1, "a slot is still held"

    def reset_device(self):
        self.settle()
        assert self.scheduler.reset_prefix_cache()

    def plan_work(self, name, count):
        end = self.calls[name].request.num_computed_tokens
        samples = not self.calls[name].request.is_prefill_chunk
        return self.scheduler.kv_cache_manager.get_block_ids(name), end - count, end, samples

    def compute(self, rank, name, tables, start, end, samples):
        call = self.calls[name]
        states = call.state_up_to(end)
        rank.compute(name, states, tables, start)
        if not rank.number:
            call.computed += end - start
            call.first_start = start if call.first_start is None else call.first_start
        return [call.forced.get(end, states[-1][0])] if samples else []


@contextlib.contextmanager
def running(config, **ranks):
    rig = Rig(config, **ranks)
    try:
        yield rig
    finally:
        rig.scheduler.shutdown()
        rig.core.model_executor.shutdown()
