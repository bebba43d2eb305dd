"""The calls that vLLM makes of a connector, each passed to the half that does the work."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvtier.core.errors import SetupError
from kvtier_workers import messages as m
from kvtier_workers.vllm import drafts, early, embeddings, identity, support
from kvtier_workers.vllm.deployment import Deployment
from kvtier_workers.vllm.messages import WORKER_KEY
from kvtier_workers.vllm.old_stores import has_old_layout, was_refused
from kvtier_workers.vllm.rank.facts_line import fetch_facts, offer_facts
from kvtier_workers.vllm.rank.half import RankHalf
from kvtier_workers.vllm.scheduler.encoder_cache import reset_with_connector
from kvtier_workers.vllm.scheduler.half import SchedulerHalf
from kvtier_workers.vllm.scheduler.layout import GroupLayout
from kvtier_workers.vllm.scheduler.links import StoreLink, WorkerLink
from kvtier_workers.vllm.scheduler.tickets import StandaloneTickets, WorkerTickets
from kvtier_workers.vllm.slot_plan import SlotPlan, plan_slot
from kvtier_workers.vllm.standalone.link import StandaloneLink
from kvtier_workers.vllm.steps import ConnectorStep, ShardFacts, StepResult
from kvtier_workers.vllm.versions import installed_version


class KVTierConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps vLLM's blocks in kvtier's host and disk tiers. Name it in `--kv-transfer-config`; only vLLM calls it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._link: StoreLink | None = None
        self._scheduler: SchedulerHalf
        self._mixes = False
        self._deployment = deployment = Deployment.of(vllm_config)
        self._replica: int = vllm_config.parallel_config.data_parallel_index
        if role == KVConnectorRole.WORKER:
            self._rank = RankHalf(vllm_config, kv_cache_config)
            return
        transfer = vllm_config.kv_transfer_config
        transfer.kv_load_failure_policy = "recompute"  # vLLM reads it next; its default fails the request
        options = transfer.kv_connector_extra_config
        self._link = WorkerLink(options[WORKER_KEY]) if WORKER_KEY in options else StandaloneLink(options, deployment)
        with self._starting():
            support.check_config(vllm_config)
            embeddings.check_closed(vllm_config)
            early.check_role(transfer.kv_role)
        if WORKER_KEY not in options:
            reset_with_connector()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """vLLM then asks while the GPU runs a step, and a load that ends meanwhile is in that step's output."""
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """vLLM then takes its hit on the device from `get_computed_blocks_for_connector`, which is ours."""
        return self._mixes

    @property
    def scheduler_half(self) -> SchedulerHalf:
        return self._scheduler

    def shutdown(self) -> None:
        if self._link:
            self._link.close()
        else:
            self._rank.close()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        assert self._link
        try:
            yield
        except SetupError as error:
            self._link.close(str(error))
            raise

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        with self._starting():
            self._layout = GroupLayout.of(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], ShardFacts]) -> None:
        assert self._link
        link, config, pool = self._link, self._vllm_config, self._kv_cache_manager.block_pool
        with self._starting():
            count, facts = config.parallel_config.world_size, list(metadata.values())
            if self._deployment.has_siblings:
                facts = [fetch_facts(self._deployment, self._replica, rank) for rank in range(count)]
            shards = _all_shards(facts, count)
            with contextlib.suppress(OSError):  # the tiers say what is wrong with it
                link.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            fingerprint = identity.model_fingerprint(config, link.data_dir / "weight-digests.json")
            may_share = not has_old_layout(link.settings, installed_version()) or was_refused(config)
            stage_ranks = config.parallel_config.tensor_parallel_size
            plan = plan_slot([shard.parts for shard in shards], stage_ranks, may_share=may_share)
            model = _describe(config, fingerprint, shards, plan, self._layout, pool)
            link.start(model, shards, plan)
        standalone = (fingerprint, self._layout.block_size, config.lora_config)
        tickets = WorkerTickets() if isinstance(link, WorkerLink) else StandaloneTickets(*standalone)
        self._scheduler = SchedulerHalf(config, self._kv_cache_manager, self._layout, link, tickets)
        # A sibling would not know which pages such a hit lacks. And vLLM 0.32 must find a draft's hit itself.
        ahead = getattr(pool, "num_hash_lookahead_tokens", 0)
        self._mixes = not (self._layout.is_plain or self._deployment.has_siblings or ahead < model.lookahead_tokens)
        if self._mixes:
            self._kv_cache_manager.get_computed_blocks_for_connector = self._scheduler.device_hit

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._deployment.has_siblings and (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False  # NIXL brings the whole prompt, and vLLM would let only the first of us load
        tokens = self._scheduler.promise(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.blocks, num_external_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(group.number for group in self._layout.vllm_groups if group.kind != "scratch")

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorStep:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.complete(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, None]:
        self._scheduler.remove(request)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_slots()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def reset_cache(self) -> bool:
        return self._scheduler.clear()

    # In each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rank.register(kv_caches)
        if self._deployment.has_siblings:
            offer_facts(self._deployment, self._replica, self._rank.facts)

    def get_handshake_metadata(self) -> ShardFacts | None:
        return None if self._deployment.has_siblings else self._rank.facts

    def bind_connector_metadata(self, connector_metadata: ConnectorStep) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._rank.before_forward(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended, failed = self._rank.take_ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._rank.take_unfilled()

    def build_connector_worker_meta(self) -> StepResult:
        return self._rank.take_result()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads start when their step's metadata is bound. None is for that step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No request runs before its load is complete."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Blocks are saved whole."""

    def wait_for_save(self) -> None:
        """vLLM calls it once the draft has run too. A block that is being saved is pinned, so no step waits for it."""
        self._rank.start_saves()


def _all_shards(facts: list[ShardFacts], count: int) -> list[ShardFacts]:
    """In the order of their ranks: stage by stage."""
    shards = sorted(facts, key=lambda shard: shard.rank)
    if (ranks := [shard.rank for shard in shards]) != list(range(count)):
        raise support.refusal("this vLLM's shards", f"it has the ranks {ranks}, and not {count} from 0")
    if problem := next((shard.problem for shard in shards if shard.problem), None):
        raise SetupError(problem)
    return shards


def _describe(
    config: Any, fingerprint: bytes, shards: list[ShardFacts], plan: SlotPlan, layout: GroupLayout, pool: Any
) -> m.CacheSpec:
    model, version = config.model_config, installed_version()
    dtype = str(model.dtype).removeprefix("torch.")
    longest_tokens = layout.longest_tokens(pool.num_gpu_blocks - 1)
    return m.CacheSpec(
        fingerprint=fingerprint,
        namespace=identity.namespace(fingerprint, version, [*plan.layouts, *layout.description]),
        description=f"{dtype} on vLLM {version}, {shards[0].backend} attention, shards: {len(shards)}",
        block_bytes=plan.block_bytes,
        value_bytes=max(shard.value_bytes for shard in shards),
        device_blocks=pool.num_gpu_blocks - 1,  # one is vLLM's null block
        context_tokens=model.max_model_len,
        groups=layout.groups,
        device_tokens=0 if layout.is_plain else max(longest_tokens, model.max_model_len),  # vLLM sees to that
        block_size=layout.block_size,
        lookahead_tokens=drafts.lookahead_tokens(config),
    )
