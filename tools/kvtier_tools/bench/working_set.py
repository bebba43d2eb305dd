"""`kvtier bench working-set`: time to first token when the prefixes in use are more than the device pool holds."""

import random
from typing import Any

from kvtier_tools.bench.endpoint import ColdAndWarm, open_endpoints
from kvtier_tools.bench.local import BLOCK_SIZE, blocks_for, budgets, settle
from kvtier_tools.bench.options import WorkingSetOptions
from kvtier_tools.bench.prompts import QUESTION_TOKENS, Prompts
from kvtier_tools.bench.samples import shares
from kvtier_tools.probes.turns import in_turn


def run_working_set(options: WorkingSetOptions) -> dict[str, Any]:
    """Prefixes are drawn at random, since in a fixed order LRU would never hit. The draws are the same in every run."""
    prompts = Prompts(options.model)
    blocks = options.prefixes * blocks_for(options.prefix_tokens + QUESTION_TOKENS)
    device = int(blocks / options.set_pools)
    host = int(options.host_pools * device)
    disk = 2 * (blocks + options.requests) if options.disk_pools is None else int(options.disk_pools * device)
    orders = {
        "cold": list(range(options.prefixes)),
        "warm": random.Random(0).choices(range(options.prefixes), k=options.requests),
    }
    with open_endpoints(options, prompts, **budgets(device=device, host=host, disk=disk)) as endpoints:
        comparison = ColdAndWarm(endpoints)
        prefixes = {name: [prompts.prefix(options.prefix_tokens) for _ in orders["cold"]] for name in endpoints}
        for group, order in orders.items():
            for number, index in enumerate(order):
                for name in in_turn(endpoints, number):
                    comparison.ask(name, group, prefixes[name][index] + prompts.question())
                    if group == "cold" or len(endpoints) > 1:
                        settle(len(endpoints))
    results = comparison.results("mean_ttft_ms").items()
    return {
        "device_pool_tokens": device * BLOCK_SIZE if options.local else None,
        "host_pool_tokens": host * BLOCK_SIZE if options.local else None,
        "servers": {name: result | {"shares": shares(comparison.samples[name]["warm"])} for name, result in results},
    }
