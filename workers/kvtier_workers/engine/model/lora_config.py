"""A PEFT adapter's config: which layers it changes, at what rank and scale, and what we would compute wrongly.

The lists are fixed rather than read from peft: serving does not need it, and its config gains keys with each version.
"""

import math
import re
from typing import Any

from kvtier.core.errors import SetupError, quoted

_USED = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "target_modules", "exclude_modules", "layers_to_transform",
}  # fmt: skip

# Options that change no logit. peft itself corrects `fan_in_fan_out` to suit each layer.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout",
    "fan_in_fan_out", "layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip

# Any option that is not named in this file must be off or empty.
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", None),  # PiSSA and its kin alter the base
}


class LoraConfig:
    """Layers go by their full names, such as `model.layers.0.self_attn.q_proj`."""

    def __init__(self, options: dict[str, Any]) -> None:
        for name, choices in _CHOICES.items():
            if options.get(name) not in choices:
                supported = ", ".join(str(choice) for choice in choices if choice is not None)
                raise SetupError(f"its config sets {name} to {quoted(options.get(name))}; supported: {supported}")
        if options.get("target_parameters"):
            raise SetupError(
                "its config sets target_parameters, to change experts or routers, which is not supported; "
                "merge it into a model instead"
            )
        for name, value in options.items():
            if value and name not in _USED | _HARMLESS | _CHOICES.keys():
                raise SetupError(f"its config sets {quoted(name)} to {quoted(value)}; only plain LoRA is supported")
        self._options = options

    def targets(self, layer: str) -> bool:
        wanted = self._options.get("target_modules")
        if _selects(self._options.get("exclude_modules"), layer):
            return False
        if wanted == "all-linear":
            return layer != "lm_head"
        if not _selects(wanted, layer):
            return False
        depths = self._options.get("layers_to_transform")
        if depths in (None, []) or not isinstance(wanted, list) or layer in wanted:
            return True
        depth = re.search(r"\.(\d+)\.", layer)
        return depth is not None and int(depth[1]) in (depths if isinstance(depths, list) else [depths])

    def rank(self, layer: str) -> int:
        rank = self._for_layer(layer, "r", "rank_pattern")
        if type(rank) is not int or rank < 1:
            raise SetupError(f"its config gives {layer} the rank {quoted(rank)}; r must be a whole number, at least 1")
        return rank

    def scale(self, layer: str) -> float:
        alpha, rank = self._for_layer(layer, "lora_alpha", "alpha_pattern"), self.rank(layer)
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise SetupError(f"its config gives {layer} the lora_alpha {quoted(alpha)}; it must be a finite number")
        return float(alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank))

    def _for_layer(self, layer: str, option: str, patterns: str) -> Any:
        for pattern, value in (self._options.get(patterns) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", layer):
                return value
        return self._options.get(option, 8)  # peft's default for both


def _selects(names: str | list[str] | None, layer: str) -> bool:
    """One string is a regular expression; a list holds the ends of names."""
    if isinstance(names, str):
        return re.fullmatch(names, layer) is not None
    return any(f".{layer}".endswith(f".{name}") for name in names or ())
