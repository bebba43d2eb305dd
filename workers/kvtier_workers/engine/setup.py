"""From settings to an engine that is ready to serve."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from kvtier.core.costs import Meters
from kvtier.core.errors import SetupError
from kvtier.core.groups import FULL, window
from kvtier.runtime import process_memory
from kvtier.runtime.resources import usable_cores
from kvtier_workers import messages as m
from kvtier_workers.attention.batch import Bucket, Span, dtype_name
from kvtier_workers.attention.choice import choose_backend, static_backend
from kvtier_workers.attention.upload import reserve_staging
from kvtier_workers.checkpoint import find_adapter, read_object
from kvtier_workers.engine import hardware
from kvtier_workers.engine.copiers import CpuCopier, CudaCopier, clear_spare_layers
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.cuda.capture import CudaCapturer
from kvtier_workers.engine.cuda.expert_choice import choose_experts
from kvtier_workers.engine.cuda.graphs import buckets_for, checked_graphs, graph_bytes
from kvtier_workers.engine.cuda.pass_choice import choose_pass, plain_pass
from kvtier_workers.engine.cuda.static_steps import StaticSteps, bucket_sizes
from kvtier_workers.engine.groups.paging import Paging
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.engine.sampling.sampler import rehearse
from kvtier_workers.engine.scheduler import BATCH_TOKENS, WARM_UP_TOKENS, SchedulerLimits
from kvtier_workers.model_support import overflows_in_float16
from kvtier_workers.settings import WorkerSettings

_FIRST_CALL_TOKENS = 64


class EngineSetup:
    """Loads the model and allocates the device pool. `attach` then adds the host pool, which the service sizes."""

    def __init__(self, settings: WorkerSettings, model_folder: Path) -> None:
        share = hardware.threads_for(usable_cores(), settings.local_workers, settings.local_index)
        torch.set_num_threads(settings.threads or share)
        self._settings = settings
        self._device = device = hardware.choose_device(settings.device, settings.local_index)
        dtype = hardware.choose_dtype(settings.dtype, device)
        if (
            settings.dtype == "auto"
            and dtype == torch.float16
            and overflows_in_float16(read_object(model_folder / "config.json"))
        ):
            dtype = torch.float32
        memo = settings.data_dir / "weight-digests.json"
        adapters = {name: find_adapter(name, source) for name, source in settings.adapters.items()}
        process_memory.bound_kernel_caches()
        self._model = load_model(
            model_folder, dtype, device, settings.block_size, memo, adapters, settings.context_length
        )
        process_memory.keep_scratch_memory()
        self._backend = choose_backend(self._model.layout, self._model.heads, device, has_sinks=self._model.has_sinks)
        can_capture = choose_experts(self._model.network, device)
        self._static_backend = static_backend(self._backend) if settings.cuda_graphs and can_capture else None
        self._fused = choose_pass(self._model, device)
        batch_tokens = settings.max_batch_tokens or BATCH_TOKENS[device.type]
        self._limits = SchedulerLimits(settings.block_size, min(settings.max_running, batch_tokens), batch_tokens)
        self._page = self._model.groups.page(self._model.layout)
        self._pool = hardware.allocate_device_pool(self._page, self._device_blocks(), device)
        paging = self._paging().fitted(len(self._pool), settings.block_size, batch_tokens)
        self._limits = replace(self._limits, paging=paging)
        self._graphs = self._capture()
        self.runner = ModelRunner(self._model, self._pool, self._backend, self._graphs, self._fused)
        self.meters = Meters(self._model.pair_cost)
        if device.type == "cuda":
            reserve_staging()
            self._load_kernels()
        self._warm_up()

    def describe(self) -> m.Loaded:
        model, paging = self._model, self._limits.paging
        attention = self._backend.__name__.removesuffix("_attention")
        cache = m.CacheSpec(
            fingerprint=model.fingerprint,
            namespace=model.groups.namespace(model.layout, model.fingerprint),
            description=(
                f"{dtype_name(model.layout.dtype)} on {self._device}, {'fused layers, ' if self._fused else ''}"
                f"{attention} attention, CUDA graphs: {'on' if self._graphs else 'off'}, "
                f"threads: {torch.get_num_threads()}"
            ),
            block_bytes=self._page.block_bytes,
            value_bytes=model.layout.dtype.itemsize,
            device_blocks=len(self._pool),
            context_tokens=model.context_tokens,
            groups=paging.groups,
            device_tokens=paging.longest_tokens(len(self._pool), self._page.block_size, model.context_tokens),
        )
        return m.Loaded(
            cache,
            vocab_size=model.vocab_size,
            tokenizer_json=model.tokenizer_json,
            chat_template=model.templates.chat,
            special_tokens=model.special_tokens,
            adapters={name: adapter.digest for name, adapter in model.adapters.items()},
            tool_chat_template=model.templates.tool_chat,
            response_template=model.templates.response,
            sampling_defaults=model.sampling_defaults,
        )

    def attach(self, host_fd: int, host_slots: int) -> Engine:
        model = self._model
        self._host = hardware.attach_host_pool(
            host_fd, host_slots, self._page.block_bytes, self._device, may_shrink=self._settings.host_cache is None
        )
        copier_type = CudaCopier if self._device.type == "cuda" else CpuCopier
        copier = copier_type(self._pool, self._host) if host_slots else None
        shape = (self._limits, len(self._pool), model.context_tokens, model.eos_token_ids)
        engine = Engine(*shape, copier, self.meters, self._settings.eviction, self.runner.masks)
        if copier and (short_pages := model.groups.short_pages(self._page)):
            engine.transfers.before_save = partial(clear_spare_layers, copier, short_pages)
        return engine

    def _paging(self) -> Paging:
        model, size = self._model, self._settings.block_size
        groups = tuple(window(tokens, size) for tokens in model.groups.windows)
        spine = window(model.only_window, size) if model.only_window else FULL
        return Paging(groups, spine)

    def _device_blocks(self) -> int:
        """The pool's pages. A size in tokens has room for them in every group, as in the other tiers."""
        layout, size, groups = self._page, self._settings.device_cache, len(self._model.groups)
        if size:
            return size.blocks("--device-cache", layout.block_size, layout.block_bytes * groups) * groups
        return self._auto_blocks() * groups

    def _auto_blocks(self) -> int:
        settings, layout = self._settings, replace(self._page, layers=self._page.layers * len(self._model.groups))
        if self._device.type == "cpu":
            return hardware.auto_device_blocks(layout, self._device, step_bytes=0, sharers=1)
        cards = 1 if ":" in settings.device else torch.cuda.device_count()
        sharers = math.ceil(settings.local_workers / cards)
        return hardware.auto_device_blocks(layout, self._device, self._working_bytes(), sharers)

    def _working_bytes(self) -> int:
        """The VRAM needed beside the pools. Graphs keep theirs to themselves, so it adds to that of a full batch."""
        model, tokens, rows = self._model, self._limits.max_batch_tokens, self._limits.max_running
        length = min(tokens, model.context_tokens)
        prefills = [model.groups.span(0, length, [0] * math.ceil(length / self._page.block_size))] * -(
            -tokens // length
        )
        digests = [b"", *(adapter.digest for adapter in model.adapters.values())]
        working_bytes = self._step_bytes(prefills, rows, digests)
        if self._static_backend:
            buckets = self._buckets(blocks=tokens)  # no pool would allow larger ones
            largest = [model.groups.span(0, 1, [0])] * max(buckets).tokens
            working_bytes += graph_bytes(model, buckets, self._step_bytes(largest, 0, [b""]))
        return working_bytes

    def _step_bytes(self, spans: list[Span], logit_rows: int, digests: list[bytes]) -> int:
        """The most VRAM that a step takes under any of those adapters, found by running it."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        scratch = hardware.allocate_device_pool(self._page, 1, self._device)
        runner = ModelRunner(self._model, scratch, self._backend, forward=self._fused)
        token_ids = [0] * sum(span.end - span.start for span in spans)
        for digest in digests:
            logits = runner.logits(token_ids, spans, list(range(logit_rows)), [digest] * len(spans))
            if logit_rows:
                rehearse(logits)
        return torch.cuda.max_memory_reserved(self._device) - before

    def _capture(self) -> StaticSteps | None:
        if not self._static_backend:
            return None
        self._capturer = CudaCapturer()
        forward, backends = self._fused or plain_pass(self._model), (self._backend, self._static_backend)
        return checked_graphs(
            self._model, forward, self._pool, backends, self._buckets(self._blocks_each), self._capturer
        )

    def _buckets(self, blocks: int) -> list[Bucket]:
        return buckets_for(self._model, blocks, self._limits.max_running, self._limits.max_batch_tokens)

    @property
    def _blocks_each(self) -> int:
        """A step's tokens have a page in every group."""
        return len(self._pool) // len(self._model.groups)

    def _longest_span(self) -> int:
        """The most tokens of one sequence that a step can hold."""
        return min(self._limits.max_batch_tokens, self._model.context_tokens, self._blocks_each * self._page.block_size)

    def _load_kernels(self) -> None:
        """cuBLAS and torch choose kernels by size, and CUDA loads each at its first launch. So run many sizes."""
        block_size, limits = self._limits.block_size, self._limits
        for tokens in reversed(bucket_sizes(self._longest_span())):
            span = self._model.groups.span(0, tokens, list(range(math.ceil(tokens / block_size))))
            try:
                rehearse(self.runner.logits([0] * tokens, [span], list(range(min(tokens, limits.max_running)))))
            except torch.OutOfMemoryError:
                raise SetupError(
                    f"{self._device} has no memory left for a step of {tokens} tokens; "
                    "lower --device-cache or --max-batch-tokens"
                ) from None

    def _warm_up(self) -> None:
        """Pay for first calls before any request does, and take a first measurement of prefill."""
        layout, room = self._model.layout, self._longest_span()
        few, tokens = min(_FIRST_CALL_TOKENS, room), min(WARM_UP_TOKENS[self._device.type], room)
        for start, end in ((0, tokens), (few // 2, few), (few - 1, few), (0, tokens)):
            slots = list(range(math.ceil(end / layout.block_size)))
            started_at = time.monotonic()
            self.runner.logits([0] * (end - start), [self._model.groups.span(start, end, slots)], [0]).cpu()
        self.meters.add_step(time.monotonic() - started_at, [(0, tokens)])
