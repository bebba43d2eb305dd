"""What a simulated worker's steps and copies cost."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import msgspec

from kvtier.core.costs import Speeds
from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.text import decode
from kvtier.core.units import MIB
from kvtier_tools.layer_mix import ALL_FULL, LayerMix
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class LinkSpeed:
    bytes_per_s: float
    latency_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Hardware:
    prefill_token_s: float
    attention_pair_s: float
    decode_step_s: float  # the least that a step with a decode takes: the weights are read once
    decode_pair_s: float  # what each token of context adds to a decode
    token_bytes: int  # if every layer had full attention
    host_read: LinkSpeed
    host_write: LinkSpeed
    disk_read: LinkSpeed
    disk_write: LinkSpeed
    peer: LinkSpeed
    on_cpu: bool = False  # it decides the default size of a step
    layers: LayerMix = ALL_FULL  # it changes what is kept, and no step's time

    def page_bytes(self, block_size: int) -> int:
        return math.ceil(self.token_bytes * block_size * self.layers.page_share(block_size))

    def step_s(self, prefills: list[tuple[int, int]], decodes: int, decode_context_tokens: int) -> float:
        """All tokens share the pass over the weights. Attention is paid for each."""
        tokens = decodes + sum(end - start for start, end in prefills)
        pairs = sum(end * end - start * start for start, end in prefills) / 2
        weights_s = max(tokens * self.prefill_token_s, self.decode_step_s if decodes else 0.0)
        return weights_s + pairs * self.attention_pair_s + decode_context_tokens * self.decode_pair_s

    def speeds(self, block_size: int = TRACE_BLOCK_TOKENS) -> Speeds:
        """What a worker would measure, alone with one request."""
        host_s, disk_s, peer_s = (
            self.page_bytes(block_size) / block_size / min(link.bytes_per_s, self.host_read.bytes_per_s)
            for link in (self.host_read, self.disk_read, self.peer)
        )
        return Speeds(self.prefill_token_s, self.attention_pair_s, host_s, disk_s, peer_token_s=peer_s)

    def faster(self, factor: float) -> Self:
        """With another device, and the same links."""
        names = ("prefill_token_s", "attention_pair_s", "decode_step_s", "decode_pair_s")
        return replace(self, **{name: getattr(self, name) / factor for name in names})


_FLOPS = 500e12

# An H100 with Llama-3.1-8B.
REFERENCE = Hardware(
    prefill_token_s=16e9 / _FLOPS,
    attention_pair_s=2 * 0.262e6 / _FLOPS,
    decode_step_s=0.015,
    decode_pair_s=0.0,
    token_bytes=128 * 1024,
    host_read=LinkSpeed(50e9),
    host_write=LinkSpeed(50e9),
    disk_read=LinkSpeed(6e9),
    disk_write=LinkSpeed(6e9),
    peer=LinkSpeed(10e9),
)
_NO_TIME = LinkSpeed(math.inf)
INSTANT = Hardware(0.0, 0.0, 0.0, 0.0, 1, _NO_TIME, _NO_TIME, _NO_TIME, _NO_TIME, _NO_TIME)

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=100)]
_Rate = Annotated[float, msgspec.Meta(ge=1e3, le=1e15)]
_MAX_PROFILE_BYTES = MIB


class _Compute(msgspec.Struct):
    prefill_token_s: Annotated[float, msgspec.Meta(gt=0, le=100)]
    attention_pair_s: _Seconds
    decode_step_s: _Seconds
    decode_pair_s: _Seconds


class _Link(msgspec.Struct):
    latency_s: _Seconds
    read_bytes_per_s: _Rate
    write_bytes_per_s: _Rate


class _Model(msgspec.Struct):
    token_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
    layer_mix: str = "full=1"


class _Profile(msgspec.Struct):
    model: _Model
    compute: _Compute | None  # each is null if the doctor could not measure it
    host: _Link | None
    disk: _Link | None
    device: str = "cuda"


def read_profile(path: Path) -> Hardware:
    """From `kvtier doctor --json`. That measures no network, so peers are as fast as the reference fleet's."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_PROFILE_BYTES)
        profile = msgspec.json.decode(decode(data, f"the profile {path}"), type=_Profile)
    except OSError as error:
        raise SetupError(f"cannot read the profile {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"the profile {path} is not what `kvtier doctor --json` prints: {one_line(error)}") from None
    compute, host, disk = profile.compute, profile.host, profile.disk
    if host and disk and not compute:
        raise SetupError(
            f"the profile {path} has no compute speed, which the doctor estimates only where kvtier's own engine runs "
            f"the model; give --layers {quoted(profile.model.layer_mix)}, with no profile or that of a similar model"
        )
    if not (compute and host and disk):
        missing = " or ".join(name for name in ("compute", "host", "disk") if not getattr(profile, name))
        raise SetupError(f"the profile {path} has no {missing} speed; `kvtier doctor` says which check failed")
    try:
        layers = LayerMix.parse(profile.model.layer_mix)
    except ValueError as error:
        raise SetupError(f"the profile {path} has a bad `model.layer_mix`: {error}") from None
    return Hardware(
        **msgspec.structs.asdict(compute),
        token_bytes=profile.model.token_bytes,
        host_read=LinkSpeed(host.read_bytes_per_s, host.latency_s),
        host_write=LinkSpeed(host.write_bytes_per_s, host.latency_s),
        disk_read=LinkSpeed(disk.read_bytes_per_s, disk.latency_s),
        disk_write=LinkSpeed(disk.write_bytes_per_s, disk.latency_s),
        peer=REFERENCE.peer,
        on_cpu=profile.device.strip().lower().startswith("cpu"),
        layers=layers,
    )
