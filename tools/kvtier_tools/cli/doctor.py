"""`kvtier doctor`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier_tools.bench.report import progress, three_digits
from kvtier_tools.cli.bench.output import AsJson, show_table
from kvtier_tools.cli.options import read_settings
from kvtier_tools.layer_mix import LayerMix
from kvtier_tools.probes.profile import Compute, TierSpeeds, load_s
from kvtier_workers.settings import WorkerSettings

_EXAMPLE_TOKENS = 4096


def _as_for_a_worker(name: str, help_text: str | None = None) -> Any:
    help_text = help_text or WorkerSettings.model_fields[name].description
    return Option(envvar=f"KVTIER_{name.upper()}", show_envvar=False, metavar="VALUE", help=help_text)


def doctor(
    model: Annotated[
        str | None,
        _as_for_a_worker(
            "model",
            "random:tiny, random:135m or random:8b; or a folder or hub name, of which only config.json is read. "
            "Default: random:8b on a GPU, else random:135m.",
        ),
    ] = None,
    device: Annotated[str | None, _as_for_a_worker("device")] = None,
    dtype: Annotated[str | None, _as_for_a_worker("dtype")] = None,
    block_size: Annotated[str | None, _as_for_a_worker("block_size")] = None,
    data_dir: Annotated[str | None, _as_for_a_worker("data_dir", "The data folder, whose disk is measured.")] = None,
    disk_dirs: Annotated[str | None, _as_for_a_worker("disk_dirs")] = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine, measure each tier, and say from which prefix length it pays.

    It needs no download and leaves an existing cache alone. Options and KVTIER_* variables are those of a worker.
    """
    flags = {"model": model, "device": device, "dtype": dtype, "block_size": block_size}
    flags |= {"data_dir": data_dir, "disk_dirs": disk_dirs}
    settings = read_settings(WorkerSettings, None, {name: value for name, value in flags.items() if value is not None})
    from kvtier_tools.doctor.examination import examine

    report = examine(settings, model, progress)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    if failed := [check["name"] for check in report["checks"] if check["status"] == "failed"]:
        raise SetupError(f"failed: {', '.join(failed)}; the report says why")


def _show(report: dict[str, Any]) -> None:
    model = report["model"]
    folders = ", ".join(f"{folder['path']} ({folder['file_system']})" for folder in report["folders"])
    print(f"Model: {model['name']} in {model['dtype']}, {_kept(model)}")
    print(f"Disk:  {folders}\n")
    checks = ([c["name"], c["status"].replace("failed", "FAILED"), c["detail"]] for c in report["checks"])
    show_table(["check", "", ""], checks, text_columns=(0, 1, 2))
    if speeds := list(_speeds(report)):
        print()
        show_table(["speed", "kvtier", "raw", "share", "raw is"], speeds, text_columns=(0, 4))
    if report["host"]:
        tokens = min(_EXAMPLE_TOKENS, model["context_tokens"])
        print()
        headings = ["tier", "pays from", "first block", f"{tokens:,} tokens", "against prefill"]
        show_table(headings, _gains(report, tokens))
    for note in (*_estimate_note(report), *report["notes"]):
        print(f"\n{note}")


def _kept(model: dict[str, Any]) -> str:
    mix = LayerMix.parse(model["layer_mix"])
    layer_bytes = model["token_bytes"] // mix.count
    parts = [f"{format_bytes(layer_bytes * (mix.full or mix.window))} of KV a token"]
    if mix.full and mix.window:
        parts.append(f"{format_bytes(layer_bytes * mix.window * mix.window_tokens)} for the last window")
    if mix.state:
        parts.append(f"{format_bytes(layer_bytes * mix.state * mix.state_tokens)} for a snapshot")
    return ", ".join(parts) + ("" if mix.resumes_anywhere else f" ({mix}, in blocks of {model['block_size']})")


def _speeds(report: dict[str, Any]) -> Iterator[list[str]]:
    def row(name: str, ours: float, raw: float, unit: str, baseline: str) -> list[str]:
        return [name, f"{three_digits(ours)} {unit}", three_digits(raw), f"{ours / raw:.0%}", baseline]

    if compute := report["compute"]:
        for name, field in (("prefill", "prefill_token_s"), ("decode", "decode_step_s")):
            ours, raw = 1 / compute[field], 1 / compute[f"raw_{field}"]
            yield row(f"{name}, estimated", ours, raw, "tokens/s", "matrix products")
    for name, tier, way, baseline in (
        ("host to device", "host", "read", "one plain copy"),
        ("device to host", "host", "write", "one plain copy"),
        ("disk read", "disk", "read", "a plain file"),
        ("disk write", "disk", "write", "a plain file, fsync"),
    ):
        if link := report[tier]:
            yield row(name, link[f"{way}_bytes_per_s"] / 1e9, link[f"raw_{way}_bytes_per_s"] / 1e9, "GB/s", baseline)


def _gains(report: dict[str, Any], tokens: int) -> Iterator[list[str]]:
    model, links = report["model"], []
    size_bytes = round(tokens * model["token_bytes"] * LayerMix.parse(model["layer_mix"]).hit_share(tokens))
    for tier in [tier for tier in ("host", "disk") if report[tier]]:
        links.append(TierSpeeds(**report[tier]))
        seconds, pays, against = load_s(links, size_bytes), "unknown", "unknown"
        if report["compute"]:
            least, gain = report["pays_from_tokens"][tier], Compute(**report["compute"]).prefill_s(tokens) / seconds
            pays = f"{least:,} tokens" if least else "never"
            against = f"{three_digits(gain)}x faster" if gain >= 1 else f"{three_digits(1 / gain)}x slower"
        yield [tier, pays, f"{three_digits(load_s(links, 0) * 1000)} ms", f"{three_digits(seconds * 1000)} ms", against]


def _estimate_note(report: dict[str, Any]) -> list[str]:
    if not report["compute"]:
        return []
    layers = f"{report['compute']['sampled_layers']} of the model's {report['model']['layers']} layers"
    graphs = "" if report["device"] == "cpu" else " They ran without CUDA graphs, so a worker may decode faster."
    return [f"Prefill and decode are estimates, from {layers} with random weights.{graphs}"]
