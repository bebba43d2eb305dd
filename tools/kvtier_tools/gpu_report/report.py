"""The report: each figure beside its floor and plain transformers, as JSON and as Markdown.

Whatever was not measured is None.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvtier_tools.bench.report import three_digits
from kvtier_tools.gpu_report.plan import BATCHES, QUESTION_TOKENS

Figures = dict[str, Any]

_FLOORS = {
    "flop_per_s": ("a matrix product", "TFLOP/s", 1e12),
    "memory_bytes_per_s": ("the device's memory", "GB/s", 1e9),
    "to_device_bytes_per_s": ("a pinned copy to the device", "GB/s", 1e9),
    "to_host_bytes_per_s": ("a pinned copy to the host", "GB/s", 1e9),
    "file_bytes_per_s": ("reading a plain file", "GB/s", 1e9),
}
_BESIDE = {
    "ms": "ms",
    "floor_ms": "floor, ms",
    "over_floor": "over floor",
    "plain_ms": "plain, ms",
    "over_plain": "over plain",
}
_MOST_TESTS_NAMED = 20
_MOST_PADDING = 16


def _find(figures: Figures, *keys: object) -> Any:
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
        plain = _find(figures, "plain", "ttft", length) or {}
        for source in ("cold", "device", "host", "disk"):
            group = _find(figures, "ttft", length, source) or {}
            yield {
                "prefix_tokens": length,
                "source": source,
                "right_tier": group.get("right_tier"),
                "over_copy_and_device_hit": _host_over_copy_and_hit(figures, length) if source == "host" else None,
                "same_token": set(group["token_ids"]) == {plain["token_id"]} if group and plain else None,
                **_beside(group.get("median_ttft_ms"), _ttft_floor_ms(figures, length, source), plain.get("ttft_ms")),
            }


def _decode(figures: Figures) -> Iterator[dict[str, Any]]:
    mean_context = figures["plan"]["context_tokens"] + figures["plan"]["new_tokens"] / 2
    for size in BATCHES:
        step_ms, plain_ms = _find(figures, "decode", size, "median_step_ms"), _find(figures, "plain", "step_ms", size)
        yield {"batch": size, **_beside(step_ms, _reading_ms(figures, size * mean_context), plain_ms)}


def _copies(figures: Figures) -> Iterator[dict[str, Any]]:
    for path in ("engine", "connector"):
        for direction in ("to_device", "to_host"):
            copy = _find(figures, "copies", path, direction) or {}
            floors = [_find(figures, "floors", f"{direction}_bytes_per_s"), copy.get("plain_bytes_per_s")]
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
    end = length + QUESTION_TOKENS
    start = 0 if source == "cold" else end - 1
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
    return _ratio(1000 * flop, _find(figures, "floors", "flop_per_s"))


def _reading_ms(figures: Figures, tokens: float) -> float | None:
    """The weights and so many tokens' KV, once from the device's memory."""
    if not (model := figures.get("model")):
        return None
    size_bytes = model["weight_bytes"] + tokens * model["token_bytes"]
    return _ratio(1000 * size_bytes, _find(figures, "floors", "memory_bytes_per_s"))


def _moving_ms(figures: Figures, tokens: int, link: str) -> float | None:
    token_bytes = _find(figures, "model", "token_bytes")
    return _ratio(token_bytes and 1000 * tokens * token_bytes, _find(figures, "floors", f"{link}_bytes_per_s"))


def _ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or not base else value / base


def _host_over_copy_and_hit(figures: Figures, length: int) -> float | None:
    """A host hit over the sum of its pinned copy and the measured device hit, if both came from their tiers."""
    host, device = (_find(figures, "ttft", length, source) or {} for source in ("host", "device"))
    copy_ms = _moving_ms(figures, length, "to_device")
    if not (copy_ms and host.get("right_tier") and device.get("right_tier")):
        return None
    return _ratio(host["median_ttft_ms"], copy_ms + device["median_ttft_ms"])


def tables(report: Figures) -> str:
    """Markdown, with its columns aligned for a terminal."""
    sections = [
        ("Parts", _parts(report)),
        ("Checks", _checks(report)),
        ("Floors", _floors(report)),
        ("Copies", _copies_rows(report)),
        ("Time to first token", _ttft_rows(report)),
        ("A decode step", _decode_rows(report)),
    ]
    shown = (f"## {title}\n\n{_table(rows)}" for title, rows in sections if len(rows) > 1)
    return "\n\n".join(["# GPU report", *_opening(report), *shown])


def _opening(report: Figures) -> list[str]:
    lines = []
    if _find(report, "plan", "on_gpu") is False:
        lines.append("**torch sees no GPU.** This run only shows that the report works; its figures are a CPU's.")
    if machine := report.get("machine"):
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        lines.append(f"{machine['device']}, {machine['cores']} cores, load {machine['load_average']:.1f}; {versions}.")
    if start := _find(report, "starts", "worker"):
        lines.append(f"Worker: {start.get('line', '-')}. Ready after {_number(start.get('seconds'))} s.")
    if method := _find(report, "copies", "connector", "method"):
        lines.append(f"The connector's copies are {method}.")
    return lines + list(dict.fromkeys(note for notes in report.get("notes", {}).values() for note in notes))


def _parts(report: Figures) -> list[list[str]]:
    rows = [["part", "seconds", "budget", "outcome"]]
    for name, part in report["parts"].items():
        outcome = part["status"]
        if outcome == "failed":
            outcome += f": {part.get('error') or 'exit status ' + str(part.get('exit_status'))}"
        rows.append([name, _number(part.get("seconds")), _number(part.get("budget_s")), outcome])
    return rows


def _checks(report: Figures) -> list[list[str]]:
    rows = [["check", "outcome"]]
    for check in _find(report, "doctor", "checks") or []:
        rows.append([f"doctor: {check['name']}", f"{check['status']}: {check['detail']}"])
    if tests := report.get("tests"):
        rows.append(
            ["GPU tests", ", ".join(f"{count} {outcome}" for outcome, count in Counter(tests.values()).items())]
        )
        amiss = [(name, outcome) for name, outcome in tests.items() if outcome not in ("passed", "not run")]
        rows += [["GPU test", f"{outcome}: {name}"] for name, outcome in amiss[:_MOST_TESTS_NAMED]]
    return rows


def _floors(report: Figures) -> list[list[str]]:
    rows = [["floor", "speed"]]
    for key, speed in report.get("floors", {}).items():
        name, unit, scale = _FLOORS[key]
        rows.append([name, f"{_number(speed, scale)} {unit}"])
    return rows


def _copies_rows(report: Figures) -> list[list[str]]:
    rows = [["path", "direction", "GB/s", "pinned copy, GB/s", "share", "launch, ms"]]
    for row in report["comparisons"]["copies"]:
        speeds = [_number(row[key], 1e9) for key in ("bytes_per_s", "floor_bytes_per_s")]
        rest = [_number(row[key]) for key in ("share", "launch_ms")]
        rows.append([row["path"], row["direction"].replace("_", " "), *speeds, *rest])
    return rows


def _ttft_rows(report: Figures) -> list[list[str]]:
    rows = [["prefix", "from", *_BESIDE.values(), "over copy + device hit", "plain's token"]]
    for row in report["comparisons"]["ttft"]:
        source = row["source"] + (" (NOT WHOLLY)" if row["right_tier"] is False else "")
        same = {True: "same", False: "differs", None: "-"}[row["same_token"]]
        cells = (_number(row[key]) for key in (*_BESIDE, "over_copy_and_device_hit"))
        rows.append([f"{row['prefix_tokens']:,}", source, *cells, same])
    return rows


def _decode_rows(report: Figures) -> list[list[str]]:
    rows = [["batch", *_BESIDE.values(), "tokens/s"]]
    for row in report["comparisons"]["decode"]:
        rate = row["ms"] and 1000 * row["batch"] / row["ms"]
        rows.append([str(row["batch"]), *(_number(row[key]) for key in _BESIDE), _number(rate)])
    return rows


def _number(value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else three_digits(value / scale)


def _table(rows: list[list[str]]) -> str:
    """The last column may hold a long error, to whose width the other rows are not padded."""
    heading, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    widths = [max(3, *map(len, column)) for column in zip(heading, *body, strict=True)]
    widths[-1] = min(widths[-1], _MOST_PADDING)
    lines = [heading, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
