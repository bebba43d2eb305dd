"""The disk tier's folder: a format marker, and numbered environments."""

import json
from pathlib import Path

from kvtier.datadir import write_whole
from kvtier.errors import SetupError
from kvtier.tiers.disk_layout import DiskLayout, environments_in
from kvtier.tiers.environment import Environment
from kvtier.tiers.record import FORMAT


def plan_environments(folder: Path, budget_bytes: int, block_bytes: int) -> tuple[DiskLayout, list[Environment]]:
    folder.mkdir(exist_ok=True, mode=0o700)
    _check_format(folder)
    layout = DiskLayout.plan(budget_bytes, block_bytes, environments_in(folder))
    return layout, [Environment(folder / f"env-{index}", layout.file_bytes) for index in range(layout.environments)]


def _check_format(folder: Path) -> None:
    marker = folder / "format.json"
    if not marker.exists():
        write_whole(marker, json.dumps({"format": FORMAT}).encode() + b"\n")
    try:
        found = int(json.loads(marker.read_bytes())["format"])
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{marker} is damaged; delete the folder {folder} to start with an empty disk tier") from None
    if found != FORMAT:
        raise SetupError(
            f"the disk tier in {folder} has format {found}, and this kvtier reads format {FORMAT}; "
            "upgrade kvtier or choose another --data-dir"
        )
