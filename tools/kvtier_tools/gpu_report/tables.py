"""The report as Markdown, with its columns aligned for a terminal. The targets come last."""

from collections import Counter
from typing import Any

from kvtier_tools.gpu_report.report import find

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

Report = dict[str, Any]


def tables(report: Report) -> str:
    sections = [
        ("Parts", _parts(report)),
        ("Checks", _checks(report)),
        ("Floors", _floors(report)),
        ("Copies", _copies(report)),
        ("Time to first token", _ttft(report)),
        ("A decode step", _decode(report)),
        ("Targets", _targets(report)),
    ]
    shown = (f"## {title}\n\n{_table(rows)}" for title, rows in sections if len(rows) > 1)
    return "\n\n".join(["# GPU report", *_opening(report), *shown])


def _opening(report: Report) -> list[str]:
    lines = []
    if find(report, "plan", "on_gpu") is False:
        lines.append("**torch sees no GPU.** This run only shows that the report works; its figures are a CPU's.")
    if machine := report.get("machine"):
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        lines.append(f"{machine['device']}, {machine['cores']} cores, load {machine['load_average']:.1f}; {versions}.")
    if start := find(report, "starts", "worker"):
        lines.append(f"Worker: {start.get('line', '-')}. Ready after {_number(start.get('seconds'))} s.")
    if method := find(report, "copies", "connector", "method"):
        lines.append(f"The connector's copies are {method}.")
    return lines + list(dict.fromkeys(note for notes in report.get("notes", {}).values() for note in notes))


def _parts(report: Report) -> list[list[str]]:
    rows = [["part", "seconds", "budget", "outcome"]]
    for name, part in report["parts"].items():
        outcome = part["status"]
        if outcome == "failed":
            outcome += f": {part.get('error') or 'exit status ' + str(part.get('exit_status'))}"
        rows.append([name, _number(part.get("seconds")), _number(part.get("budget_s")), outcome])
    return rows


def _checks(report: Report) -> list[list[str]]:
    rows = [["check", "outcome"]]
    for check in find(report, "doctor", "checks") or []:
        rows.append([f"doctor: {check['name']}", f"{check['status']}: {check['detail']}"])
    if tests := report.get("tests"):
        rows.append(
            ["GPU tests", ", ".join(f"{count} {outcome}" for outcome, count in Counter(tests.values()).items())]
        )
        amiss = [(name, outcome) for name, outcome in tests.items() if outcome not in ("passed", "not run")]
        rows += [["GPU test", f"{outcome}: {name}"] for name, outcome in amiss[:_MOST_TESTS_NAMED]]
    return rows


def _floors(report: Report) -> list[list[str]]:
    rows = [["floor", "speed"]]
    for key, speed in report.get("floors", {}).items():
        name, unit, scale = _FLOORS[key]
        rows.append([name, f"{_number(speed, scale)} {unit}"])
    return rows


def _copies(report: Report) -> list[list[str]]:
    rows = [["path", "direction", "GB/s", "pinned copy, GB/s", "share", "launch, ms"]]
    for row in report["comparisons"]["copies"]:
        speeds = [_number(row[key], 1e9) for key in ("bytes_per_s", "floor_bytes_per_s")]
        rest = [_number(row[key]) for key in ("share", "launch_ms")]
        rows.append([row["path"], row["direction"].replace("_", " "), *speeds, *rest])
    return rows


def _ttft(report: Report) -> list[list[str]]:
    rows = [["prefix", "from", *_BESIDE.values(), "plain's token"]]
    for row in report["comparisons"]["ttft"]:
        source = row["source"] + (" (NOT WHOLLY)" if row["right_tier"] is False else "")
        same = {True: "same", False: "differs", None: "-"}[row["same_token"]]
        rows.append([f"{row['prefix_tokens']:,}", source, *(_number(row[key]) for key in _BESIDE), same])
    return rows


def _decode(report: Report) -> list[list[str]]:
    rows = [["batch", *_BESIDE.values(), "tokens/s"]]
    for row in report["comparisons"]["decode"]:
        rate = row["ms"] and 1000 * row["batch"] / row["ms"]
        rows.append([str(row["batch"]), *(_number(row[key]) for key in _BESIDE), _number(rate)])
    return rows


def _targets(report: Report) -> list[list[str]]:
    rows = [["target", "ratio", "must be", "verdict"]]
    for target in report["targets"]:
        unjudged = "not measured" if target["ratio"] is None else "needs a GPU"
        verdict = {True: "met", False: "MISSED", None: unjudged}[target["met"]]
        rows.append([target["name"], _number(target["ratio"]), f"{target['bound']} {target['limit']}", verdict])
    return rows


def _number(value: float | None, scale: float = 1.0) -> str:
    if value is None:
        return "-"
    return f"{value / scale:,.0f}" if value / scale >= 100 else f"{value / scale:.3g}"


def _table(rows: list[list[str]]) -> str:
    """The last column may hold a long error, to whose width the other rows are not padded."""
    heading, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    widths = [max(3, *map(len, column)) for column in zip(heading, *body, strict=True)]
    widths[-1] = min(widths[-1], _MOST_PADDING)
    lines = [heading, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
