"""From a worker's settings to a vLLM engine that has loaded its model and adapters. vLLM's HTTP server is not run."""

import argparse
import copy
import importlib
import logging
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.abstract import Executor

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.units import GIB
from kvtier.runtime.resources import usable_memory
from kvtier_workers import messages as m
from kvtier_workers.checkpoint import file_state, find_adapter, read_object
from kvtier_workers.engine.model.tokenizer import choose_tokenizer, export_tokenizer
from kvtier_workers.generation_config import end_token_ids
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.templates import with_processors_template
from kvtier_workers.vllm import early, identity, support
from kvtier_workers.vllm.messages import WORKER_KEY, WORKER_SCHEDULERS
from kvtier_workers.vllm.old_stores import OLD_BLOCK_SIZE, has_old_layout, keep_whole_windows, was_refused
from kvtier_workers.vllm.scheduler.adapters import adapter_digest, adapter_states
from kvtier_workers.vllm.versions import installed_version
from kvtier_workers.vllm.worker import alignment
from kvtier_workers.vllm.worker.image_memory import ImageMemory, image_memory_bytes
from kvtier_workers.vllm.worker.image_processor import ImageProcessor
from kvtier_workers.vllm.worker.images import Images
from kvtier_workers.vllm.worker.token_pool import sized_executor

log = logging.getLogger(__name__)

_LORAS_AT_ONCE = 8
_BLACKWELL = 100  # its compute capability
_CONNECTORS_SETTINGS = {"data_dir", "load_policy", "host_cache", "disk_cache", "disk_dirs"}
_SERVER_FLAGS_IN = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args")


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> Any:
        raise SetupError(f"in vLLM's arguments: {one_line(message)[:400]}")


class Launch:
    def __init__(self, settings: WorkerSettings, folder: Path, socket_path: str, host_path: str) -> None:
        early.plug_in()
        self._folder = folder
        self._adapter_folders = {name: find_adapter(name, source) for name, source in settings.adapters.items()}
        self._states = self._file_states()
        arguments = AsyncEngineArgs.from_cli_args(_parse(_command_line(settings, folder)))
        own = settings.model_dump(mode="json", include=_CONNECTORS_SETTINGS)
        arguments.kv_transfer_config = KVTransferConfig(
            kv_connector="KVTierConnector",
            kv_connector_module_path="kvtier_workers.vllm",
            kv_role="kv_both",
            kv_connector_extra_config={WORKER_KEY: {"settings": own, "socket": socket_path, "host_pool": host_path}},
        )
        _adjust(arguments, settings, len(self._adapter_folders))
        tokenizer, differs = choose_tokenizer(folder)
        self._tokenizer = export_tokenizer(tokenizer, folder)
        if differs:
            alignment.use_tokenizer(arguments, tokenizer, folder, settings.data_dir / "tokenizer")
        try:
            _part_dense_replicas(arguments)
            self.config = _engine_config(arguments, settings, folder)
        except (ValueError, NotImplementedError, RuntimeError, OSError) as error:
            raise SetupError(f"vLLM refuses its arguments: {one_line(error)[:600]}") from None
        support.check_config(self.config)
        if arguments.disable_hybrid_kv_cache_manager is None:
            keep_whole_windows(self.config, settings, installed_version())
        scheduling = self.config.scheduler_config
        scheduling.scheduler_cls = WORKER_SCHEDULERS[bool(scheduling.async_scheduling)]
        self._vocab_size = self.config.model_config.get_vocab_size()
        self._end_token_ids = end_token_ids(folder, self._tokenizer.eos_token_id, self._vocab_size)
        self._sampling_defaults = alignment.sampling_defaults(self.config.model_config, folder)
        self.adapters = {
            name: adapter_digest(path, self.config.lora_config) for name, path in self._adapter_folders.items()
        }
        self.loras: dict[bytes, Any] = {}  # one for each content, so that vLLM shares blocks as our keys do
        for name, digest in self.adapters.items():
            self.loras.setdefault(digest, LoRARequest(name, len(self.loras) + 1, str(self._adapter_folders[name])))
        size = settings.device_cache
        tokens = size.amount if size and size.in_tokens else 0
        self._executor = sized_executor(self.config, tokens) if tokens else Executor.get_class(self.config)
        self._logs_stats = not arguments.disable_log_stats
        self._image_cache_bytes = _take_image_cache(self.config.model_config.multimodal_config)
        self._image_input = m.ImageInput()
        self.images: Images | None = None

    def start(self) -> Any:
        engine = AsyncLLM(self.config, self._executor, self._logs_stats, log_requests=False)
        alignment.add_end_tokens(engine, self._end_token_ids)
        if processor := ImageProcessor.of(engine.renderer.mm_processor, self.config.model_config):
            memory = ImageMemory(image_memory_bytes(usable_memory().total_bytes))
            self._image_input, self.images = processor.input, Images(processor, self._image_cache_bytes, memory)
        return engine

    def describe(self, cache: m.CacheSpec) -> m.Loaded:
        tokenizer = self._tokenizer
        templates = with_processors_template(tokenizer.templates, self._folder) if self.images else tokenizer.templates
        return m.Loaded(
            cache,
            vocab_size=self._vocab_size,
            tokenizer_json=tokenizer.json,
            chat_template=templates.chat,
            special_tokens=tokenizer.special_tokens,
            adapters=self.adapters,
            tool_chat_template=templates.tool_chat,
            response_template=templates.response,
            sampling_defaults=self._sampling_defaults,
            images=self._image_input,
            in_lock_step=self.config.parallel_config.data_parallel_size > 1,
        )

    async def load_adapters(self, engine: Any) -> None:
        for lora in self.loras.values():
            try:
                await engine.add_lora(lora)
            except Exception as error:  # vLLM passes on its core's errors as plain exceptions
                raise SetupError(f"vLLM refuses the adapter {quoted(lora.name)}: {one_line(error)[:400]}") from None
        if self._states != self._file_states():
            raise SetupError("the weights or an adapter changed while they were read; start again")

    def _file_states(self) -> list[object]:
        weights = map(file_state, identity.weight_files(self._folder))
        return [*weights, *map(adapter_states, self._adapter_folders.values())]


def _take_image_cache(media: Any) -> int:
    """The bytes of vLLM's cache of processed images. Ours takes its place, since that has no tenants and no purge."""
    if media is None:
        return 0
    if media.media_io_kwargs:
        log.warning("keys do not cover how an image is decoded, so --media-io-kwargs does nothing in a worker")
    size_bytes, media.mm_processor_cache_gb = int(media.mm_processor_cache_gb * GIB), 0
    return size_bytes


def _engine_config(arguments: Any, settings: WorkerSettings, folder: Path) -> Any:
    def build(block_size: int | None) -> Any:
        own = copy.deepcopy(arguments)
        own.block_size = block_size
        return alignment.engine_config(own, folder, UsageContext.OPENAI_API_SERVER)  # for its batch sizes

    is_old = has_old_layout(settings, installed_version())
    if "block_size" in settings.model_fields_set:
        return build(settings.block_size)
    config = build(None)
    if not is_old or was_refused(config):
        return config
    is_sparse = "index_topk" in str(read_object(folder / "config.json"))
    if is_sparse and not current_platform.has_device_capability(_BLACKWELL):
        return config  # its backends take no such blocks, so the disk tier has none of this model's
    log.info("keeping blocks of %d tokens, as in the disk tier; empty that to let vLLM choose", OLD_BLOCK_SIZE)
    return build(OLD_BLOCK_SIZE)


def _part_dense_replicas(arguments: Any) -> None:
    """They share nothing, and vLLM takes a rank only for an MoE model."""
    if arguments.data_parallel_rank is None:
        return
    plain = copy.deepcopy(arguments)
    plain.max_model_len = None
    if not plain.create_model_config().is_moe:
        arguments.data_parallel_size, arguments.data_parallel_rank = 1, None
        arguments.data_parallel_external_lb = False


def _command_line(settings: WorkerSettings, folder: Path) -> list[str]:
    return [
        f"--model={folder}",
        f"--served-model-name={settings.served_model_name or settings.model}",
        f"--max-num-seqs={settings.max_running}",
        *([f"--dtype={settings.dtype}"] if settings.dtype != "auto" else []),
        *settings.vllm_args,
    ]


def _parse(words: list[str]) -> argparse.Namespace:
    """A command line of `vllm serve` works. What it says to the HTTP server is passed over, with a warning."""
    parser = AsyncEngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    engine_flags = set(vars(parser.parse_args([words[0]])))
    for module in _SERVER_FLAGS_IN:
        try:
            importlib.import_module(module).FrontendArgs.add_cli_args(parser)
            break
        except (ImportError, AttributeError):
            continue
    defaults, given = vars(parser.parse_args([words[0]])), parser.parse_args(words)
    if unused := [name for name, value in vars(given).items() if name not in engine_flags and value != defaults[name]]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
        log.warning("vLLM's HTTP server does not run in a worker, so these do nothing: %s", flags)
    assert isinstance(given, argparse.Namespace)
    return given


def _adjust(arguments: Any, settings: WorkerSettings, adapter_count: int) -> None:
    if arguments.structured_outputs_config.backend not in ("auto", "guidance"):
        raise SetupError("a worker's structured output needs vLLM's guidance backend; do not choose another")
    arguments.structured_outputs_config.backend = "guidance"
    if arguments.reasoning_parser or arguments.structured_outputs_config.reasoning_parser:
        log.warning("routers write grammars for the whole answer, so --reasoning-parser does nothing in a worker")
        arguments.reasoning_parser = arguments.structured_outputs_config.reasoning_parser = ""
    if adapter_count:  # all stay in memory, so vLLM never reads their files again
        arguments.enable_lora = True
        # With vLLM's default of 1, one adapter's requests keep out all others'.
        if not any(word.partition("=")[0] == "--max-loras" for word in settings.vllm_args):
            arguments.max_loras = min(adapter_count, _LORAS_AT_ONCE)
        arguments.max_cpu_loras = max(adapter_count, arguments.max_loras, arguments.max_cpu_loras or 0)
    if (size := settings.device_cache) and not size.in_tokens:
        shards = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
        arguments.kv_cache_memory_bytes = size.amount // shards
