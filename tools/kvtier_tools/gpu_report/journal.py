"""Figures on their way from a part to the report: a file of JSON lines, which outlives a part that dies."""

import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "journal.jsonl"
        self._path.touch()

    def record(self, *keys: object, value: Any) -> None:
        """`record("ttft", 4096, "cold", value=...)` sets `report["ttft"]["4096"]["cold"]`."""
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([[str(key) for key in keys], value])}\n")

    def size_bytes(self) -> int:
        return self._path.stat().st_size

    def read(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for line in self._path.read_text().splitlines():
            try:
                (*parents, last), value = json.loads(line)
            except ValueError:  # empty, or cut short
                continue
            place = figures
            for key in parents:
                place = place.setdefault(key, {})
            place[last] = value
        return figures
