from kvtier.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RemovalCause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REMOVAL_CAUSE_UNSPECIFIED: _ClassVar[RemovalCause]
    REMOVAL_CAUSE_EVICTED: _ClassVar[RemovalCause]
    REMOVAL_CAUSE_FAILED: _ClassVar[RemovalCause]
    REMOVAL_CAUSE_ORPHANED: _ClassVar[RemovalCause]
    REMOVAL_CAUSE_EXPIRED: _ClassVar[RemovalCause]
    REMOVAL_CAUSE_PURGED: _ClassVar[RemovalCause]
REMOVAL_CAUSE_UNSPECIFIED: RemovalCause
REMOVAL_CAUSE_EVICTED: RemovalCause
REMOVAL_CAUSE_FAILED: RemovalCause
REMOVAL_CAUSE_ORPHANED: RemovalCause
REMOVAL_CAUSE_EXPIRED: RemovalCause
REMOVAL_CAUSE_PURGED: RemovalCause

class WorkerGenerateRequest(_message.Message):
    __slots__ = ("request_id", "fingerprint", "token_ids", "tenant_salt", "cache_salt", "owner", "generation", "max_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos", "logprobs", "expected_cached_tokens", "adapter_digest", "grammar", "cache_mode", "retention", "policy", "answered_tokens", "peer", "sampling", "prompt_logprobs", "tenant", "memory_only", "purges_seen", "shared_blocks", "images", "unexpanded_token_ids", "processed_image_bytes")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TENANT_SALT_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    CACHE_MODE_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_ONLY_FIELD_NUMBER: _ClassVar[int]
    PURGES_SEEN_FIELD_NUMBER: _ClassVar[int]
    SHARED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    UNEXPANDED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROCESSED_IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    fingerprint: bytes
    token_ids: bytes
    tenant_salt: bytes
    cache_salt: str
    owner: str
    generation: str
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    ignore_eos: bool
    logprobs: int
    expected_cached_tokens: int
    adapter_digest: bytes
    grammar: str
    cache_mode: _inference_pb2.CacheMode
    retention: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Retention]
    policy: OwnerPolicy
    answered_tokens: int
    peer: PeerHint
    sampling: _inference_pb2.SamplingOptions
    prompt_logprobs: bool
    tenant: str
    memory_only: bool
    purges_seen: int
    shared_blocks: int
    images: _containers.RepeatedCompositeFieldContainer[Image]
    unexpanded_token_ids: bytes
    processed_image_bytes: int
    def __init__(self, request_id: _Optional[str] = ..., fingerprint: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., tenant_salt: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., owner: _Optional[str] = ..., generation: _Optional[str] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., ignore_eos: bool = ..., logprobs: _Optional[int] = ..., expected_cached_tokens: _Optional[int] = ..., adapter_digest: _Optional[bytes] = ..., grammar: _Optional[str] = ..., cache_mode: _Optional[_Union[_inference_pb2.CacheMode, str]] = ..., retention: _Optional[_Iterable[_Union[_inference_pb2.Retention, _Mapping]]] = ..., policy: _Optional[_Union[OwnerPolicy, _Mapping]] = ..., answered_tokens: _Optional[int] = ..., peer: _Optional[_Union[PeerHint, _Mapping]] = ..., sampling: _Optional[_Union[_inference_pb2.SamplingOptions, _Mapping]] = ..., prompt_logprobs: bool = ..., tenant: _Optional[str] = ..., memory_only: bool = ..., purges_seen: _Optional[int] = ..., shared_blocks: _Optional[int] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., unexpanded_token_ids: _Optional[bytes] = ..., processed_image_bytes: _Optional[int] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("digest", "data", "offset", "length")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    offset: int
    length: int
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ExpandImagesRequest(_message.Message):
    __slots__ = ("fingerprint", "token_ids", "images", "root", "owner", "tenant", "keep", "max_tokens", "max_age_s")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_S_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    token_ids: bytes
    images: _containers.RepeatedCompositeFieldContainer[Image]
    root: bytes
    owner: str
    tenant: str
    keep: bool
    max_tokens: int
    max_age_s: float
    def __init__(self, fingerprint: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., root: _Optional[bytes] = ..., owner: _Optional[str] = ..., tenant: _Optional[str] = ..., keep: bool = ..., max_tokens: _Optional[int] = ..., max_age_s: _Optional[float] = ...) -> None: ...

class ExpandImagesResponse(_message.Message):
    __slots__ = ("token_ids", "images", "at_least_tokens", "processed_image_bytes")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROCESSED_IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    images: _containers.RepeatedCompositeFieldContainer[Image]
    at_least_tokens: int
    processed_image_bytes: int
    def __init__(self, token_ids: _Optional[bytes] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., at_least_tokens: _Optional[int] = ..., processed_image_bytes: _Optional[int] = ...) -> None: ...

class PeerHint(_message.Message):
    __slots__ = ("address", "blocks", "partial_tokens")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    address: str
    blocks: int
    partial_tokens: int
    def __init__(self, address: _Optional[str] = ..., blocks: _Optional[int] = ..., partial_tokens: _Optional[int] = ...) -> None: ...

class HandOverRequest(_message.Message):
    __slots__ = ("peers",)
    PEERS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, peers: _Optional[_Iterable[str]] = ...) -> None: ...

class HandOverResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OwnerPolicy(_message.Message):
    __slots__ = ("max_age_s", "memory_only", "retention_quota_tokens")
    MAX_AGE_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_ONLY_FIELD_NUMBER: _ClassVar[int]
    RETENTION_QUOTA_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_age_s: float
    memory_only: bool
    retention_quota_tokens: int
    def __init__(self, max_age_s: _Optional[float] = ..., memory_only: bool = ..., retention_quota_tokens: _Optional[int] = ...) -> None: ...

class WorkerGenerateResponse(_message.Message):
    __slots__ = ("token_id", "logprobs", "finish_reason", "cache", "watch_sequence", "prompt_logprobs", "unusable_tokens")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    WATCH_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    UNUSABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    logprobs: _inference_pb2.TokenLogprobs
    finish_reason: _inference_pb2.FinishReason
    cache: _inference_pb2.CacheReport
    watch_sequence: int
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    unusable_tokens: int
    def __init__(self, token_id: _Optional[int] = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ..., finish_reason: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., cache: _Optional[_Union[_inference_pb2.CacheReport, _Mapping]] = ..., watch_sequence: _Optional[int] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., unusable_tokens: _Optional[int] = ...) -> None: ...

class MultiplexRequest(_message.Message):
    __slots__ = ("cancels", "starts")
    class Start(_message.Message):
        __slots__ = ("handle", "request")
        HANDLE_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        handle: int
        request: WorkerGenerateRequest
        def __init__(self, handle: _Optional[int] = ..., request: _Optional[_Union[WorkerGenerateRequest, _Mapping]] = ...) -> None: ...
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedCompositeFieldContainer[MultiplexRequest.Start]
    def __init__(self, cancels: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[_Union[MultiplexRequest.Start, _Mapping]]] = ...) -> None: ...

class MultiplexResponse(_message.Message):
    __slots__ = ("handles", "token_ids", "details", "failures")
    class Detail(_message.Message):
        __slots__ = ("index", "response")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        RESPONSE_FIELD_NUMBER: _ClassVar[int]
        index: int
        response: WorkerGenerateResponse
        def __init__(self, index: _Optional[int] = ..., response: _Optional[_Union[WorkerGenerateResponse, _Mapping]] = ...) -> None: ...
    class Failure(_message.Message):
        __slots__ = ("handle", "code", "details", "draining")
        HANDLE_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        DETAILS_FIELD_NUMBER: _ClassVar[int]
        DRAINING_FIELD_NUMBER: _ClassVar[int]
        handle: int
        code: int
        details: str
        draining: bool
        def __init__(self, handle: _Optional[int] = ..., code: _Optional[int] = ..., details: _Optional[str] = ..., draining: bool = ...) -> None: ...
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    details: _containers.RepeatedCompositeFieldContainer[MultiplexResponse.Detail]
    failures: _containers.RepeatedCompositeFieldContainer[MultiplexResponse.Failure]
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., details: _Optional[_Iterable[_Union[MultiplexResponse.Detail, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[MultiplexResponse.Failure, _Mapping]]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("router_id",)
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    def __init__(self, router_id: _Optional[str] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("hello", "snapshot", "update", "question")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    snapshot: BlockEvent
    update: Update
    question: Question
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., snapshot: _Optional[_Union[BlockEvent, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., question: _Optional[_Union[Question, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("worker", "incarnation", "sequence", "model", "device_tokens", "max_running", "peer_host", "peer_port", "block_format", "groups")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    PEER_HOST_FIELD_NUMBER: _ClassVar[int]
    PEER_PORT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FORMAT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    incarnation: str
    sequence: int
    model: ModelInfo
    device_tokens: int
    max_running: int
    peer_host: str
    peer_port: int
    block_format: bytes
    groups: _containers.RepeatedCompositeFieldContainer[LayerGroup]
    def __init__(self, worker: _Optional[str] = ..., incarnation: _Optional[str] = ..., sequence: _Optional[int] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ..., device_tokens: _Optional[int] = ..., max_running: _Optional[int] = ..., peer_host: _Optional[str] = ..., peer_port: _Optional[int] = ..., block_format: _Optional[bytes] = ..., groups: _Optional[_Iterable[_Union[LayerGroup, _Mapping]]] = ...) -> None: ...

class LayerGroup(_message.Message):
    __slots__ = ("kind", "last_blocks")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LAST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    last_blocks: int
    def __init__(self, kind: _Optional[str] = ..., last_blocks: _Optional[int] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "fingerprint", "block_size", "context_tokens", "vocab_size", "tokenizer_digest", "adapters", "lookahead_tokens")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: bytes
    block_size: int
    context_tokens: int
    vocab_size: int
    tokenizer_digest: bytes
    adapters: _containers.ScalarMap[str, bytes]
    lookahead_tokens: int
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[bytes] = ..., block_size: _Optional[int] = ..., context_tokens: _Optional[int] = ..., vocab_size: _Optional[int] = ..., tokenizer_digest: _Optional[bytes] = ..., adapters: _Optional[_Mapping[str, bytes]] = ..., lookahead_tokens: _Optional[int] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("sequence", "events", "load", "incidents", "digest", "draining", "tiers", "pinned_blocks", "purge_position", "certificates_expire_at")
    class IncidentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class CertificatesExpireAtEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PURGE_POSITION_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATES_EXPIRE_AT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    events: _containers.RepeatedCompositeFieldContainer[BlockEvent]
    load: Load
    incidents: _containers.ScalarMap[str, int]
    digest: int
    draining: bool
    tiers: _containers.RepeatedCompositeFieldContainer[TierStats]
    pinned_blocks: int
    purge_position: int
    certificates_expire_at: _containers.ScalarMap[str, float]
    def __init__(self, sequence: _Optional[int] = ..., events: _Optional[_Iterable[_Union[BlockEvent, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., incidents: _Optional[_Mapping[str, int]] = ..., digest: _Optional[int] = ..., draining: bool = ..., tiers: _Optional[_Iterable[_Union[TierStats, _Mapping]]] = ..., pinned_blocks: _Optional[int] = ..., purge_position: _Optional[int] = ..., certificates_expire_at: _Optional[_Mapping[str, float]] = ...) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("tier", "capacity_blocks", "used_blocks", "evicted_blocks", "read_bytes", "written_bytes", "failed_share", "blocks_to_encrypt")
    TIER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    USED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILED_SHARE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_TO_ENCRYPT_FIELD_NUMBER: _ClassVar[int]
    tier: str
    capacity_blocks: int
    used_blocks: int
    evicted_blocks: int
    read_bytes: int
    written_bytes: int
    failed_share: float
    blocks_to_encrypt: int
    def __init__(self, tier: _Optional[str] = ..., capacity_blocks: _Optional[int] = ..., used_blocks: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., read_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., failed_share: _Optional[float] = ..., blocks_to_encrypt: _Optional[int] = ...) -> None: ...

class BlockEvent(_message.Message):
    __slots__ = ("keys", "tiers", "cause", "parents")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    tiers: int
    cause: RemovalCause
    parents: bytes
    def __init__(self, keys: _Optional[bytes] = ..., tiers: _Optional[int] = ..., cause: _Optional[_Union[RemovalCause, str]] = ..., parents: _Optional[bytes] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("requests", "speeds", "stalled_s")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    STALLED_S_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestLoad]
    speeds: Speeds
    stalled_s: float
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestLoad, _Mapping]]] = ..., speeds: _Optional[_Union[Speeds, _Mapping]] = ..., stalled_s: _Optional[float] = ...) -> None: ...

class RequestLoad(_message.Message):
    __slots__ = ("request_id", "prefill_from", "prefill_to")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FROM_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TO_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prefill_from: int
    prefill_to: int
    def __init__(self, request_id: _Optional[str] = ..., prefill_from: _Optional[int] = ..., prefill_to: _Optional[int] = ...) -> None: ...

class Speeds(_message.Message):
    __slots__ = ("prefill_token_s", "attention_pair_s", "host_token_s", "disk_token_s", "request_s", "peer_token_s", "step_s")
    PREFILL_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_PAIR_S_FIELD_NUMBER: _ClassVar[int]
    HOST_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    DISK_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    REQUEST_S_FIELD_NUMBER: _ClassVar[int]
    PEER_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    prefill_token_s: float
    attention_pair_s: float
    host_token_s: float
    disk_token_s: float
    request_s: float
    peer_token_s: float
    step_s: float
    def __init__(self, prefill_token_s: _Optional[float] = ..., attention_pair_s: _Optional[float] = ..., host_token_s: _Optional[float] = ..., disk_token_s: _Optional[float] = ..., request_s: _Optional[float] = ..., peer_token_s: _Optional[float] = ..., step_s: _Optional[float] = ...) -> None: ...

class GetTokenizerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetTokenizerResponse(_message.Message):
    __slots__ = ("tokenizer_json", "chat_template", "special_tokens", "tool_chat_template", "response_template", "sampling_defaults", "max_images", "image_placeholder")
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    chat_template: str
    special_tokens: _containers.ScalarMap[str, str]
    tool_chat_template: str
    response_template: str
    sampling_defaults: _containers.ScalarMap[str, float]
    max_images: int
    image_placeholder: str
    def __init__(self, tokenizer_json: _Optional[str] = ..., chat_template: _Optional[str] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., tool_chat_template: _Optional[str] = ..., response_template: _Optional[str] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., max_images: _Optional[int] = ..., image_placeholder: _Optional[str] = ...) -> None: ...

class BlockCounts(_message.Message):
    __slots__ = ("blocks",)
    class BlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.ScalarMap[str, int]
    def __init__(self, blocks: _Optional[_Mapping[str, int]] = ...) -> None: ...

class SyncPurgesRequest(_message.Message):
    __slots__ = ("request",)
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    request: bytes
    def __init__(self, request: _Optional[bytes] = ...) -> None: ...

class SyncPurgesResponse(_message.Message):
    __slots__ = ("reply",)
    REPLY_FIELD_NUMBER: _ClassVar[int]
    reply: bytes
    def __init__(self, reply: _Optional[bytes] = ...) -> None: ...

class SetRulesRequest(_message.Message):
    __slots__ = ("policies",)
    class PoliciesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: OwnerPolicy
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[OwnerPolicy, _Mapping]] = ...) -> None: ...
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.MessageMap[str, OwnerPolicy]
    def __init__(self, policies: _Optional[_Mapping[str, OwnerPolicy]] = ...) -> None: ...

class SetRulesResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerPurgeRequest(_message.Message):
    __slots__ = ("all", "owner", "key", "retired", "key_owner", "id", "parent")
    ALL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    KEY_OWNER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    all: bool
    owner: OwnerScope
    key: bytes
    retired: Retired
    key_owner: str
    id: bytes
    parent: bytes
    def __init__(self, all: bool = ..., owner: _Optional[_Union[OwnerScope, _Mapping]] = ..., key: _Optional[bytes] = ..., retired: _Optional[_Union[Retired, _Mapping]] = ..., key_owner: _Optional[str] = ..., id: _Optional[bytes] = ..., parent: _Optional[bytes] = ...) -> None: ...

class OwnerScope(_message.Message):
    __slots__ = ("owner",)
    OWNER_FIELD_NUMBER: _ClassVar[int]
    owner: str
    def __init__(self, owner: _Optional[str] = ...) -> None: ...

class Retired(_message.Message):
    __slots__ = ("generations",)
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    generations: _containers.RepeatedCompositeFieldContainer[OwnerGeneration]
    def __init__(self, generations: _Optional[_Iterable[_Union[OwnerGeneration, _Mapping]]] = ...) -> None: ...

class OwnerGeneration(_message.Message):
    __slots__ = ("owner", "generation")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    owner: str
    generation: str
    def __init__(self, owner: _Optional[str] = ..., generation: _Optional[str] = ...) -> None: ...

class WorkerPinRequest(_message.Message):
    __slots__ = ("owner", "keys", "ttl_s")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    owner: str
    keys: bytes
    ttl_s: float
    def __init__(self, owner: _Optional[str] = ..., keys: _Optional[bytes] = ..., ttl_s: _Optional[float] = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("request", "tier")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    request: WorkerGenerateRequest
    tier: str
    def __init__(self, request: _Optional[_Union[WorkerGenerateRequest, _Mapping]] = ..., tier: _Optional[str] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ("found", "moved_tokens")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    MOVED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    found: _inference_pb2.TierTokens
    moved_tokens: int
    def __init__(self, found: _Optional[_Union[_inference_pb2.TierTokens, _Mapping]] = ..., moved_tokens: _Optional[int] = ...) -> None: ...

class SetDrainingRequest(_message.Message):
    __slots__ = ("draining", "wait_s")
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    wait_s: float
    def __init__(self, draining: bool = ..., wait_s: _Optional[float] = ...) -> None: ...

class SetDrainingResponse(_message.Message):
    __slots__ = ("requests", "handing_over", "handed_blocks")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    HANDING_OVER_FIELD_NUMBER: _ClassVar[int]
    HANDED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    handing_over: bool
    handed_blocks: int
    def __init__(self, requests: _Optional[int] = ..., handing_over: bool = ..., handed_blocks: _Optional[int] = ...) -> None: ...

class AskRoutersRequest(_message.Message):
    __slots__ = ("from_router", "to_router", "question", "timeout_s")
    FROM_ROUTER_FIELD_NUMBER: _ClassVar[int]
    TO_ROUTER_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    from_router: str
    to_router: str
    question: bytes
    timeout_s: float
    def __init__(self, from_router: _Optional[str] = ..., to_router: _Optional[str] = ..., question: _Optional[bytes] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class AskRoutersResponse(_message.Message):
    __slots__ = ("replies", "silent")
    class RepliesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.ScalarMap[str, bytes]
    silent: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replies: _Optional[_Mapping[str, bytes]] = ..., silent: _Optional[_Iterable[str]] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("id", "question")
    ID_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    id: str
    question: bytes
    def __init__(self, id: _Optional[str] = ..., question: _Optional[bytes] = ...) -> None: ...

class ReplyRequest(_message.Message):
    __slots__ = ("question_id", "router_id", "reply")
    QUESTION_ID_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    question_id: str
    router_id: str
    reply: bytes
    def __init__(self, question_id: _Optional[str] = ..., router_id: _Optional[str] = ..., reply: _Optional[bytes] = ...) -> None: ...

class ReplyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
