from kvtier.v1 import inference_pb2 as _inference_pb2
from kvtier.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Prompt(_message.Message):
    __slots__ = ("tenant", "model", "text", "tokens", "openai_body", "anthropic_body", "cache_salt")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENAI_BODY_FIELD_NUMBER: _ClassVar[int]
    ANTHROPIC_BODY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    model: str
    text: str
    tokens: _inference_pb2.TokenIds
    openai_body: str
    anthropic_body: str
    cache_salt: str
    def __init__(self, tenant: _Optional[str] = ..., model: _Optional[str] = ..., text: _Optional[str] = ..., tokens: _Optional[_Union[_inference_pb2.TokenIds, _Mapping]] = ..., openai_body: _Optional[str] = ..., anthropic_body: _Optional[str] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("routers", "workers")
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    routers: _containers.RepeatedCompositeFieldContainer[RouterStatus]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    def __init__(self, routers: _Optional[_Iterable[_Union[RouterStatus, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ...) -> None: ...

class RouterStatus(_message.Message):
    __slots__ = ("id", "host", "problem", "version", "uptime_s", "tenants_version", "tenants_problem", "cache_mode", "cache_percent", "serving_workers", "traffic", "processes", "pending_tenants_version")
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    TENANTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENANTS_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CACHE_MODE_FIELD_NUMBER: _ClassVar[int]
    CACHE_PERCENT_FIELD_NUMBER: _ClassVar[int]
    SERVING_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    PENDING_TENANTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    host: str
    problem: str
    version: str
    uptime_s: float
    tenants_version: str
    tenants_problem: str
    cache_mode: str
    cache_percent: float
    serving_workers: int
    traffic: Traffic
    processes: int
    pending_tenants_version: str
    def __init__(self, id: _Optional[str] = ..., host: _Optional[str] = ..., problem: _Optional[str] = ..., version: _Optional[str] = ..., uptime_s: _Optional[float] = ..., tenants_version: _Optional[str] = ..., tenants_problem: _Optional[str] = ..., cache_mode: _Optional[str] = ..., cache_percent: _Optional[float] = ..., serving_workers: _Optional[int] = ..., traffic: _Optional[_Union[Traffic, _Mapping]] = ..., processes: _Optional[int] = ..., pending_tenants_version: _Optional[str] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("requests", "failed", "hit_requests", "prompt_tokens", "cached_tokens", "miss_reasons", "ttft_bounds_s", "ttft_counts", "ttft_sum_s", "in_flight")
    class CachedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissReasonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    HIT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_REASONS_FIELD_NUMBER: _ClassVar[int]
    TTFT_BOUNDS_S_FIELD_NUMBER: _ClassVar[int]
    TTFT_COUNTS_FIELD_NUMBER: _ClassVar[int]
    TTFT_SUM_S_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    requests: int
    failed: int
    hit_requests: int
    prompt_tokens: int
    cached_tokens: _containers.ScalarMap[str, int]
    miss_reasons: _containers.ScalarMap[str, int]
    ttft_bounds_s: _containers.RepeatedScalarFieldContainer[float]
    ttft_counts: _containers.RepeatedScalarFieldContainer[int]
    ttft_sum_s: float
    in_flight: int
    def __init__(self, requests: _Optional[int] = ..., failed: _Optional[int] = ..., hit_requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[_Mapping[str, int]] = ..., miss_reasons: _Optional[_Mapping[str, int]] = ..., ttft_bounds_s: _Optional[_Iterable[float]] = ..., ttft_counts: _Optional[_Iterable[int]] = ..., ttft_sum_s: _Optional[float] = ..., in_flight: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "address", "state", "problem", "model", "fingerprint", "block_size", "requests", "queued_tokens", "indexed_blocks", "tiers", "speeds", "incidents", "pinned_blocks", "failing_peers", "further_groups")
    class IncidentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FAILING_PEERS_FIELD_NUMBER: _ClassVar[int]
    FURTHER_GROUPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    state: str
    problem: str
    model: str
    fingerprint: str
    block_size: int
    requests: int
    queued_tokens: int
    indexed_blocks: int
    tiers: _containers.RepeatedCompositeFieldContainer[_worker_pb2.TierStats]
    speeds: _worker_pb2.Speeds
    incidents: _containers.ScalarMap[str, int]
    pinned_blocks: int
    failing_peers: _containers.RepeatedScalarFieldContainer[str]
    further_groups: int
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., state: _Optional[str] = ..., problem: _Optional[str] = ..., model: _Optional[str] = ..., fingerprint: _Optional[str] = ..., block_size: _Optional[int] = ..., requests: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., indexed_blocks: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[_worker_pb2.TierStats, _Mapping]]] = ..., speeds: _Optional[_Union[_worker_pb2.Speeds, _Mapping]] = ..., incidents: _Optional[_Mapping[str, int]] = ..., pinned_blocks: _Optional[int] = ..., failing_peers: _Optional[_Iterable[str]] = ..., further_groups: _Optional[int] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("report", "tenant", "model", "routed_at_s", "prompt_tokens", "reusable_tokens", "summary", "candidates", "workers_considered")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROUTED_AT_S_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REUSABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_CONSIDERED_FIELD_NUMBER: _ClassVar[int]
    report: _inference_pb2.CacheReport
    tenant: str
    model: str
    routed_at_s: float
    prompt_tokens: int
    reusable_tokens: int
    summary: str
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    workers_considered: int
    def __init__(self, report: _Optional[_Union[_inference_pb2.CacheReport, _Mapping]] = ..., tenant: _Optional[str] = ..., model: _Optional[str] = ..., routed_at_s: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., reusable_tokens: _Optional[int] = ..., summary: _Optional[str] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., workers_considered: _Optional[int] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("worker", "chosen", "match", "predicted_ttft_ms", "cost_ms", "requests", "unusable_tokens")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_TTFT_MS_FIELD_NUMBER: _ClassVar[int]
    COST_MS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    UNUSABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    chosen: bool
    match: _inference_pb2.TierTokens
    predicted_ttft_ms: float
    cost_ms: float
    requests: int
    unusable_tokens: int
    def __init__(self, worker: _Optional[str] = ..., chosen: bool = ..., match: _Optional[_Union[_inference_pb2.TierTokens, _Mapping]] = ..., predicted_ttft_ms: _Optional[float] = ..., cost_ms: _Optional[float] = ..., requests: _Optional[int] = ..., unusable_tokens: _Optional[int] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("prompt",)
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("prompt_tokens", "reusable_tokens", "candidates")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REUSABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    reusable_tokens: int
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, prompt_tokens: _Optional[int] = ..., reusable_tokens: _Optional[int] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("verdicts",)
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    def __init__(self, verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("router", "worker", "problem", "worker_blocks", "indexed_blocks", "equal")
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    WORKER_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EQUAL_FIELD_NUMBER: _ClassVar[int]
    router: str
    worker: str
    problem: str
    worker_blocks: int
    indexed_blocks: int
    equal: bool
    def __init__(self, router: _Optional[str] = ..., worker: _Optional[str] = ..., problem: _Optional[str] = ..., worker_blocks: _Optional[int] = ..., indexed_blocks: _Optional[int] = ..., equal: bool = ...) -> None: ...

class ListTenantsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTenantsResponse(_message.Message):
    __slots__ = ("tenants_version", "tenants")
    TENANTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    tenants_version: str
    tenants: _containers.RepeatedCompositeFieldContainer[TenantInfo]
    def __init__(self, tenants_version: _Optional[str] = ..., tenants: _Optional[_Iterable[_Union[TenantInfo, _Mapping]]] = ...) -> None: ...

class TenantInfo(_message.Message):
    __slots__ = ("id", "group", "generation", "keys", "cache_mode", "cache_percent", "max_age_s", "memory_only", "requests_per_minute", "max_concurrent", "special_tokens_in_chats")
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CACHE_MODE_FIELD_NUMBER: _ClassVar[int]
    CACHE_PERCENT_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_ONLY_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_IN_CHATS_FIELD_NUMBER: _ClassVar[int]
    id: str
    group: str
    generation: str
    keys: _containers.RepeatedScalarFieldContainer[str]
    cache_mode: str
    cache_percent: float
    max_age_s: float
    memory_only: bool
    requests_per_minute: float
    max_concurrent: int
    special_tokens_in_chats: bool
    def __init__(self, id: _Optional[str] = ..., group: _Optional[str] = ..., generation: _Optional[str] = ..., keys: _Optional[_Iterable[str]] = ..., cache_mode: _Optional[str] = ..., cache_percent: _Optional[float] = ..., max_age_s: _Optional[float] = ..., memory_only: bool = ..., requests_per_minute: _Optional[float] = ..., max_concurrent: _Optional[int] = ..., special_tokens_in_chats: bool = ...) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("prompt", "prefetch_tier", "worker")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_TIER_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    prefetch_tier: str
    worker: str
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., prefetch_tier: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class WarmResponse(_message.Message):
    __slots__ = ("worker", "prompt_tokens", "found", "added_tokens")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    ADDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    prompt_tokens: int
    found: _inference_pb2.TierTokens
    added_tokens: int
    def __init__(self, worker: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., found: _Optional[_Union[_inference_pb2.TierTokens, _Mapping]] = ..., added_tokens: _Optional[int] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("prompt", "ttl_s")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    ttl_s: float
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., ttl_s: _Optional[float] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("prompt", "tenant")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    tenant: str
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., tenant: _Optional[str] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("tenant", "prefix", "all", "from_token", "in_place")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    FROM_TOKEN_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    prefix: Prompt
    all: bool
    from_token: int
    in_place: bool
    def __init__(self, tenant: _Optional[str] = ..., prefix: _Optional[_Union[Prompt, _Mapping]] = ..., all: bool = ..., from_token: _Optional[int] = ..., in_place: bool = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("worker", "undrain", "wait_s")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    UNDRAIN_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    worker: str
    undrain: bool
    wait_s: float
    def __init__(self, worker: _Optional[str] = ..., undrain: bool = ..., wait_s: _Optional[float] = ...) -> None: ...

class EditTenantRequest(_message.Message):
    __slots__ = ("action", "id", "api_key_sha256", "keep_old_keys", "group", "force", "in_place")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[EditTenantRequest.Action]
        ACTION_ADD: _ClassVar[EditTenantRequest.Action]
        ACTION_ROTATE: _ClassVar[EditTenantRequest.Action]
        ACTION_REMOVE: _ClassVar[EditTenantRequest.Action]
    ACTION_UNSPECIFIED: EditTenantRequest.Action
    ACTION_ADD: EditTenantRequest.Action
    ACTION_ROTATE: EditTenantRequest.Action
    ACTION_REMOVE: EditTenantRequest.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    API_KEY_SHA256_FIELD_NUMBER: _ClassVar[int]
    KEEP_OLD_KEYS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    action: EditTenantRequest.Action
    id: str
    api_key_sha256: str
    keep_old_keys: bool
    group: str
    force: bool
    in_place: bool
    def __init__(self, action: _Optional[_Union[EditTenantRequest.Action, str]] = ..., id: _Optional[str] = ..., api_key_sha256: _Optional[str] = ..., keep_old_keys: bool = ..., group: _Optional[str] = ..., force: bool = ..., in_place: bool = ...) -> None: ...

class SwitchCacheRequest(_message.Message):
    __slots__ = ("tenant", "mode", "percent", "force")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    mode: _inference_pb2.CacheMode
    percent: float
    force: bool
    def __init__(self, tenant: _Optional[str] = ..., mode: _Optional[_Union[_inference_pb2.CacheMode, str]] = ..., percent: _Optional[float] = ..., force: bool = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("id", "at_s", "summary", "confirmed", "workers", "routers", "tenants")
    ID_FIELD_NUMBER: _ClassVar[int]
    AT_S_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    at_s: float
    summary: str
    confirmed: bool
    workers: _containers.RepeatedCompositeFieldContainer[Confirmation]
    routers: _containers.RepeatedCompositeFieldContainer[Confirmation]
    tenants: TenantsChange
    def __init__(self, id: _Optional[str] = ..., at_s: _Optional[float] = ..., summary: _Optional[str] = ..., confirmed: bool = ..., workers: _Optional[_Iterable[_Union[Confirmation, _Mapping]]] = ..., routers: _Optional[_Iterable[_Union[Confirmation, _Mapping]]] = ..., tenants: _Optional[_Union[TenantsChange, _Mapping]] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("name", "problem", "blocks", "requests")
    class BlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    problem: str
    blocks: _containers.ScalarMap[str, int]
    requests: int
    def __init__(self, name: _Optional[str] = ..., problem: _Optional[str] = ..., blocks: _Optional[_Mapping[str, int]] = ..., requests: _Optional[int] = ...) -> None: ...

class TenantsChange(_message.Message):
    __slots__ = ("written", "version", "file_name", "content", "base_version", "base_checksum")
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FILE_NAME_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    BASE_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    written: bool
    version: str
    file_name: str
    content: str
    base_version: str
    base_checksum: str
    def __init__(self, written: bool = ..., version: _Optional[str] = ..., file_name: _Optional[str] = ..., content: _Optional[str] = ..., base_version: _Optional[str] = ..., base_checksum: _Optional[str] = ...) -> None: ...
