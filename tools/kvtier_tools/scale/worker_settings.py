"""The settings that a test's own workers get."""

import math
from pathlib import Path

from kvtier.config.sizes import Size
from kvtier.config.yamlfile import read_mapping
from kvtier.core.errors import SetupError, quoted
from kvtier_tools.cli.options import read_settings
from kvtier_tools.simulator.hardware import Hardware
from kvtier_tools.simulator.sizes import disk_tokens, pool_tokens
from kvtier_tools.simulator.spec import FleetSpec
from kvtier_workers.service.tiers.auto_sizes import HOST_POOLS, wanted_disk_bytes
from kvtier_workers.settings import EngineSettings

_MAX_POOL_BLOCKS = 1 << 20  # each takes memory in a simulated worker


def worker_settings(config: Path | None, flags: dict[str, str | None], hardware: Hardware | None) -> EngineSettings:
    """Simulated workers default to the simulator's, and bytes stand for the tokens that their model fits in them."""
    given = read_settings(EngineSettings, config, {name: value for name, value in flags.items() if value is not None})
    if config and (engine := read_mapping(config, "config file").get("engine", "kvtier")) != "kvtier":
        raise SetupError(f"engine in {config} is {quoted(engine)}; deploy such workers, and test them with --router")
    if not hardware:
        return given
    chosen, fleet = given.model_fields_set, FleetSpec()
    device, host, disk = fleet.device_tokens, fleet.host_tokens, fleet.disk_tokens
    block_size = given.block_size if "block_size" in chosen else fleet.block_size
    if given.device_cache:
        device = pool_tokens("--device-cache", given.device_cache, hardware)
    if "host_cache" in chosen:
        host = pool_tokens("--host-cache", given.host_cache or Size(HOST_POOLS * device, in_tokens=True), hardware)
    try:
        if "disk_cache" in chosen:
            disk = disk_tokens(given.disk_cache or Size(wanted_disk_bytes(device * hardware.token_bytes)), hardware)
    except ValueError as error:
        raise SetupError(f"--disk-cache: {error}") from None
    try:
        groups = 1 + len(hardware.layers.paging(block_size).groups)
    except ValueError as error:
        raise SetupError(f"with blocks of {block_size} tokens, the profile's mix of layers is bad: {error}") from None
    share = hardware.layers.page_share(block_size)
    for flag, tokens in (("--device-cache", device), ("--host-cache", host), ("--disk-cache", disk)):
        if tokens > (most := int(_MAX_POOL_BLOCKS * block_size * share)):
            raise SetupError(f"{flag} holds {tokens:,} tokens; a simulated worker's tier may hold {most:,} at most")
    handover = given.handover_size
    tiers = {
        "device_cache": device,
        "host_cache": host,
        "disk_cache": disk,
        "handover_size": handover.amount // (1 if handover.in_tokens else hardware.token_bytes),
    }
    own = {"served_model_name": "simulated", "adapters": {}, "block_size": block_size}
    # As in the simulator, a tier keeps its bytes. A worker's size in tokens has a page for them in every group.
    sizes = {name: Size(math.ceil(tokens / (share * groups)), in_tokens=True) for name, tokens in tiers.items()}
    return given.model_copy(update=own | sizes)
