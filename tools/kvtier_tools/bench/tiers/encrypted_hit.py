"""The time to first token of a disk hit, on a worker with a disk key and on one without."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import secret_file
from kvtier_tools.bench.local import BLOCK_SIZE, DataFolder, blocks_for, budgets, data_folder, settle
from kvtier_tools.bench.options import ClusterOptions, TiersOptions
from kvtier_tools.bench.prompts import QUESTION_TOKENS, Prompts
from kvtier_tools.bench.report import progress
from kvtier_tools.bench.samples import TtftSample, first_token, summary
from kvtier_tools.probes.disk import ENCRYPTED, TIER
from kvtier_tools.probes.turns import take_turns

_HITS_A_ROUND = 3


@dataclass(frozen=True)
class _Contender:
    folder: DataFolder
    client: Client


def measure_hits(options: TiersOptions, parent: Path) -> dict[str, Any]:
    """The device and host pools hold one prompt, so two prefixes that take turns push each other out to the disk."""
    prompts = Prompts(options.model)
    prefixes = [prompts.prefix(options.prefix_tokens) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(_serving(name, options, parent)) for name in (TIER, ENCRYPTED)}

        def ask(name: str, number: int) -> TtftSample:
            contenders[name].folder.drop_from_page_cache()
            _, sample = first_token(contenders[name].client, prefixes[number % 2] + prompts.question())
            progress(f"{name}: {sample.ttft_ms:,.0f} ms, {sample.by_tier['disk']:,} tokens from disk")
            settle()
            return sample

        take_turns(contenders, range(len(prefixes)), ask)
        samples = take_turns(contenders, range(options.rounds * _HITS_A_ROUND), ask)
    if not all(sample.by_tier["disk"] for hits in samples.values() for sample in hits):
        raise SetupError("a prefix was not loaded from disk; the worker's log says why")
    return {"groups": {name: summary(hits) for name, hits in samples.items()}}


@contextlib.contextmanager
def _serving(name: str, options: TiersOptions, parent: Path) -> Iterator[_Contender]:
    blocks = blocks_for(length := options.prefix_tokens + QUESTION_TOKENS)
    sizes = budgets(device=blocks, host=length // BLOCK_SIZE, disk=8 * blocks)
    with data_folder(ClusterOptions(options.model, data_dir=parent)) as folder:
        key_file = secret_file(folder.path, "disk-key") if name == ENCRYPTED else None
        cluster = folder.cluster(**sizes, load_policy="always", disk_key_file=key_file)
        with cluster, Client(cluster.grpc_address) as client:
            yield _Contender(folder, client)
