"""Each figure beside its floor and plain transformers, and the targets. Whatever was not measured is None."""

from collections.abc import Iterator
from typing import Any

from kvtier_tools.gpu_report.plan import BATCHES, QUESTION_TOKENS

SOURCES = ("cold", "device", "host", "disk")

_LEAST_COPY_SHARE = 0.9
_MOST_OVER_BANDWIDTH = 1.5
_MOST_OVER_COPY_AND_HIT = 1.3

Figures = dict[str, Any]


def find(figures: Figures, *keys: object) -> Any:
    value: Any = figures
    for key in keys:
        value = None if value is None else value.get(str(key))
    return value


def comparisons(figures: Figures) -> dict[str, list[dict[str, Any]]]:
    if "plan" not in figures:
        return {"ttft": [], "decode": [], "copies": []}
    return {"ttft": list(_ttft(figures)), "decode": list(_decode(figures)), "copies": list(_copies(figures))}


def _ttft(figures: Figures) -> Iterator[dict[str, Any]]:
    for length in figures["plan"]["prefix_tokens"]:
        plain = find(figures, "plain", "ttft", length) or {}
        for source in SOURCES:
            group = find(figures, "ttft", length, source) or {}
            yield {
                "prefix_tokens": length,
                "source": source,
                "right_tier": group.get("right_tier"),
                "same_token": set(group["token_ids"]) == {plain["token_id"]} if group and plain else None,
                **_beside(group.get("median_ttft_ms"), _ttft_floor_ms(figures, length, source), plain.get("ttft_ms")),
            }


def _decode(figures: Figures) -> Iterator[dict[str, Any]]:
    mean_context = figures["plan"]["context_tokens"] + figures["plan"]["new_tokens"] / 2
    for size in BATCHES:
        step_ms, plain_ms = find(figures, "decode", size, "median_step_ms"), find(figures, "plain", "step_ms", size)
        yield {"batch": size, **_beside(step_ms, _reading_ms(figures, size * mean_context), plain_ms)}


def _copies(figures: Figures) -> Iterator[dict[str, Any]]:
    for path in ("engine", "connector"):
        for direction in ("to_device", "to_host"):
            copy = find(figures, "copies", path, direction) or {}
            floors = [find(figures, "floors", f"{direction}_bytes_per_s"), copy.get("plain_bytes_per_s")]
            floor = max(filter(None, floors), default=None)
            yield {
                "path": path,
                "direction": direction,
                "bytes_per_s": copy.get("bytes_per_s"),
                "floor_bytes_per_s": floor,
                "share": _ratio(copy.get("bytes_per_s"), floor),
                "launch_ms": copy.get("launch_ms"),
            }


def _beside(ms: float | None, floor_ms: float | None, plain_ms: float | None) -> dict[str, float | None]:
    ratios = {"over_floor": _ratio(ms, floor_ms), "over_plain": _ratio(ms, plain_ms)}
    return {"ms": ms, "floor_ms": floor_ms, "plain_ms": plain_ms} | ratios


def _ttft_floor_ms(figures: Figures, length: int, source: str) -> float | None:
    """The step that computes the new tokens, after the load. A load runs at the speed of its slowest link."""
    start, end = 0 if source == "cold" else length, length + QUESTION_TOKENS
    step = [_computing_ms(figures, start, end), _reading_ms(figures, start)]
    links = {"host": ["to_device"], "disk": ["file", "to_device"]}.get(source, [])
    load = [_moving_ms(figures, length, link) for link in links]
    if None in step + load:
        return None
    return max(filter(None, step)) + max(filter(None, load), default=0.0)


def _computing_ms(figures: Figures, start: int, end: int) -> float | None:
    if not (model := figures.get("model")):
        return None
    pairs = (end * (end + 1) - start * (start + 1)) // 2
    flop = (end - start) * model["token_flop"] + pairs * model["pair_flop"]
    return _ratio(1000 * flop, find(figures, "floors", "flop_per_s"))


def _reading_ms(figures: Figures, tokens: float) -> float | None:
    """The weights and so many tokens' KV, once from the device's memory."""
    if not (model := figures.get("model")):
        return None
    size_bytes = model["weight_bytes"] + tokens * model["token_bytes"]
    return _ratio(1000 * size_bytes, find(figures, "floors", "memory_bytes_per_s"))


def _moving_ms(figures: Figures, tokens: int, link: str) -> float | None:
    token_bytes = find(figures, "model", "token_bytes")
    return _ratio(token_bytes and 1000 * tokens * token_bytes, find(figures, "floors", f"{link}_bytes_per_s"))


def _ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or not base else value / base


def targets(figures: Figures, rows: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """`met` is None where the figure is missing, and on a CPU, for which the targets were not set."""
    if "plan" not in figures:
        return []

    def target(name: str, ratio: float | None, bound: str, limit: float) -> dict[str, Any]:
        met = None
        if ratio is not None and figures["plan"]["on_gpu"]:
            met = ratio >= limit if bound == "at least" else ratio <= limit
        return {"name": name, "ratio": ratio, "bound": bound, "limit": limit, "met": met}

    length = figures["plan"]["prefix_tokens"][1]
    hits_ms = {row["source"]: row["ms"] for row in rows["ttft"] if row["prefix_tokens"] == length and row["right_tier"]}
    copy_ms, device_ms = _moving_ms(figures, length, "to_device"), hits_ms.get("device")
    host_ratio = _ratio(hits_ms.get("host"), copy_ms and device_ms and copy_ms + device_ms)
    return [
        *(
            target(f"{row['path']}: host to device, over a pinned copy", row["share"], "at least", _LEAST_COPY_SHARE)
            for row in rows["copies"]
            if row["direction"] == "to_device"
        ),
        *(
            target(
                f"a decode step of {row['batch']}, over its floor", row["over_floor"], "at most", _MOST_OVER_BANDWIDTH
            )
            for row in rows["decode"]
        ),
        target(
            f"a host hit of {length:,}, over its copy and a device hit", host_ratio, "at most", _MOST_OVER_COPY_AND_HIT
        ),
    ]
