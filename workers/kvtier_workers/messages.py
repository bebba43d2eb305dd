"""What the service and the engine say to each other about the model and about requests.

The start is Start → Loaded → Attach → Ready, or Failed. Blocks move by the messages of `kvtier.store.messages`.
"""

from typing import Literal

from msgspec import Struct, field

from kvtier.core.blocks import Change, Owner, Peer, Policy, Tier
from kvtier.core.costs import Speeds
from kvtier.core.groups import Groups
from kvtier.core.keys import Key
from kvtier.core.message import Message
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.store import messages as tiers

MissReason = Literal["recompute_faster", "load_failed"]


class Start(Message, frozen=True):
    settings_json: str
    model_folder: str
    host_fd: int


class Failed(Message, frozen=True):
    reason: str


class CacheSpec(Message, frozen=True):
    """What the tiers must know of a model's KV."""

    fingerprint: bytes
    namespace: bytes
    description: str
    block_bytes: int
    value_bytes: int
    device_blocks: int
    context_tokens: int
    groups: Groups = ()  # besides the spine; `block_bytes` is the room of one page, of any group
    lookahead_tokens: int = 0  # see `block_keys`
    block_size: int = 0  # if the engine has chosen it, in place of the setting
    device_tokens: int = 0  # of the longest sequence that the pool holds, if that is not a block for each slot


class ImageInput(Struct, frozen=True):
    """What routers must know of how a model takes images."""

    max_count: int = 0
    placeholder: str = ""


class Loaded(Message, frozen=True):
    cache: CacheSpec
    vocab_size: int
    tokenizer_json: str
    chat_template: str
    special_tokens: dict[str, str]
    adapters: dict[str, bytes] = field(default_factory=dict)  # name to digest
    tool_chat_template: str = ""
    response_template: str = ""
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    images: ImageInput = ImageInput()
    in_lock_step: bool = False  # with the engines of other workers


class Attach(Message, frozen=True):
    """The host pool now has this many slots."""

    host_slots: int


class Ready(Message, frozen=True):
    speeds: Speeds


class CacheParams(Struct, frozen=True, array_like=True):
    """Whose a request is, and how it may use the cache. It is all that a store client needs beside the tokens."""

    root: Key
    owner: Owner
    arrived_at: float  # time.monotonic(), which processes share
    arrived_wall_at: float = 0.0  # the same moment in Unix time: the age of its blocks counts from there
    mode: CacheMode = CacheMode.ON
    policy: Policy = Policy()
    retention: tuple[tuple[int, float], ...] = ()  # (blocks of the prompt, seconds)
    peer: Peer | None = None
    memory_only: bool = False  # the request's own wish, beside its owner's policy
    tenant_id: str = ""  # if the owner is its group
    shared_blocks: int = 0  # the router has seen the prompt part from another there, perhaps on another worker

    @property
    def caller(self) -> str:
        """The tenant whose share of the worker it uses."""
        return self.tenant_id or self.owner.tenant


class Image(Struct, frozen=True):
    digest: bytes
    data: bytes
    offset: int
    length: int


class ImageScope(Struct, frozen=True):
    root: Key
    owner: str
    caller: str
    keep: bool  # whether the processed images may be cached
    max_age_s: float


class Expand(Message, frozen=True):
    """Which tokens does this prompt have with its images? A `Cancel` ends it."""

    request_id: str
    packed_tokens: bytes
    images: tuple[Image, ...]
    scope: ImageScope
    max_tokens: int


class Expanded(Message, frozen=True):
    request_id: str
    packed_tokens: bytes = b""
    places: list[tuple[int, int]] = field(default_factory=list)  # each image's offset and length
    processed_image_bytes: int = 0
    at_least_tokens: int = 0  # instead, if the images alone have more than `max_tokens`
    problem: str = ""


class Submit(Message, frozen=True):
    request_id: str
    packed_tokens: bytes
    sampling: Sampling
    cache: CacheParams
    adapter_digest: bytes = b""
    grammar: str = ""
    answered_tokens: int = 0  # the last so many tokens are the start of the answer, from another worker
    expected_cached_tokens: int = 0
    load_only: bool = False  # compute nothing: its one `Token` has only the report
    images: tuple[Image, ...] = ()
    unexpanded_tokens: bytes = b""  # with images: the prompt with a placeholder for each
    processed_image_bytes: int = 0  # as `Expanded` gave it


class Cancel(Message, frozen=True):
    request_id: str


class Ping(Message, frozen=True):
    """The engine's process sends it back between two steps."""


class Stop(Message, frozen=True):
    """Drop every request, hand over the blocks that the host has not got yet, and exit."""


class SampledToken(Struct, frozen=True):
    """A sampled token. `top` lists (token id, log-probability), most likely first."""

    token_id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = []


class SamplingError(Struct, frozen=True):
    """Why a request cannot go on. With `bad_request`, the request itself is at fault."""

    reason: str
    bad_request: bool = False
    overloaded: bool = False  # it may be sent again


class Report(Struct):
    """A prompt's way through the engine, in tokens and seconds."""

    cached: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys(Tier, 0))  # by where they came from
    written: int = 0
    queue_s: float = 0.0
    load_s: float = 0.0
    prefill_s: float = 0.0
    miss_reason: MissReason | None = None  # set if blocks that the worker held were computed again
    unusable: int = 0  # their KV was held, but no snapshot or window to resume from: see `HitPlan.unusable_blocks`


class Token(Message, frozen=True):
    request_id: str
    sampled: SampledToken
    finish_reason: str | None  # "stop" or "length"
    report: Report | None  # with the first token
    prompt_logprobs: bytes = b""  # with the first token, if asked for; see `bridge.prompt_logprobs`


class Aborted(Message, frozen=True):
    request_id: str
    cause: SamplingError


class Progress(Message, frozen=True):
    """For each request whose prefill moved on, the tokens that it no longer has to compute."""

    computed: dict[str, int]
    speeds: Speeds


class Changes(Message, frozen=True):
    changes: list[Change]


class Lookup(Message, frozen=True):
    """Which of these blocks are below the device? For an engine that must know before it gives a request its slots."""

    lookup_id: int
    keys: list[Key]


class Held(Message, frozen=True):
    """For each key, the fastest `Tier` that has it, or 0. A hint: nothing is held for the one who asked."""

    lookup_id: int
    tiers: bytes
    leaves: dict[Key, Tier] = field(default_factory=dict)  # of those blocks


ToEngine = Start | Attach | Submit | Expand | Cancel | Stop | Held | tiers.ToEngine | tiers.Command
FromEngine = Failed | Loaded | Ready | Token | Aborted | Progress | Changes | Lookup | tiers.FromEngine
