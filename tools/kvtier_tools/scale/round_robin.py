"""`python -m kvtier_tools.scale.round_robin round-robin FLAGS`: `kvtier router`, but the workers take turns."""

from collections.abc import Sequence

from kvtier.core.keys import Key
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.index import Index
from kvtier_router.router import run_router
from kvtier_router.routing.policy import Choice, choose
from kvtier_router.settings import RouterSettings
from kvtier_tools.__main__ import main
from kvtier_tools.cli.main import app
from kvtier_tools.cli.options import settings_command


def take_turns(
    index: Index,
    workers: Sequence[WorkerView],
    keys: list[Key],
    prompt_tokens: int,
    block_size: int,
    hint: str,
    sources: Sequence[WorkerView],
) -> Choice:
    """The worker chosen longest ago. It is told of no peer."""
    return choose(index, [min(workers, key=lambda worker: worker.chosen_at)], keys, prompt_tokens, block_size)


if __name__ == "__main__":
    app.command("round-robin")(settings_command(RouterSettings, lambda settings: run_router(settings, take_turns)))
    main()
