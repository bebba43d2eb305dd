"""The variables by which one chat template turns thoughts off or on, and sets their effort."""

import re
from collections.abc import Callable

from kvtier_router.request import EFFORTS, Json

_SWITCHES = ("enable_thinking", "thinking")
_LEVEL = "reasoning_effort"
_FLAGS = {"low_effort": EFFORTS[:2], "medium_effort": EFFORTS[:3]}  # Nemotron's
_USUAL_LEVELS = ["low", "medium", "high"]
# For a template without a switch: how its prompt ends, and the empty thought that can follow.
_EMPTY_THOUGHTS = {
    "<think>\n": "\n</think>\n\n",
    "<think>": "</think>",
    "[/INST]": "[THINK][/THINK]",
    "[/TOOL_RESULTS]": "[THINK][/THINK]",
    "<|start|>assistant": "<|channel|>analysis<|message|><|end|><|start|>assistant",
}


class Efforts:
    """`render` gives the prompt of a small chat with some variables, or nothing if the template refuses them."""

    def __init__(self, source: str, names: set[str], render: Callable[[Json], str]) -> None:
        self._switches = [name for name in _SWITCHES if name in names and render({name: True}) != render({name: False})]
        self._flags = {name: levels for name, levels in _FLAGS.items() if name in names}
        self._levels: list[str] = []
        self._takes_none = False
        if _LEVEL in names:
            spelled = set(re.findall(r"""["'](\w+)["']""", source))
            levels = _USUAL_LEVELS if "PROBE" in render({_LEVEL: "PROBE"}) else [e for e in EFFORTS if e in spelled]
            self._levels = [level for level in levels if render({_LEVEL: level})]
            self._takes_none = "none" in spelled and bool(render({_LEVEL: "none"}))
        self._is_off_by_default = self._takes_none and render({}) == render({_LEVEL: "none"})
        self._mentions_thoughts = any(mark in source for mark in ("</think>", "[THINK]", "<|channel|>analysis"))
        self._must_close = self._mentions_thoughts and not (self._switches or self._takes_none)
        self._can_close = bool(self.empty_thought(render({})))

    def variables(self, effort: str) -> Json:
        variables: Json = dict.fromkeys(self._switches, effort != "none")
        variables |= {name: True for name, levels in self._flags.items() if effort in levels}
        if effort == "none" and self._takes_none:
            variables[_LEVEL] = effort
        elif self._levels and (effort != "on" or self._is_off_by_default):
            wanted = EFFORTS.index({"none": "minimal", "on": "high"}.get(effort, effort))
            variables[_LEVEL] = min(reversed(self._levels), key=lambda level: abs(EFFORTS.index(level) - wanted))
        return variables

    def empty_thought(self, prompt: str) -> str:
        return next((rest for end, rest in _EMPTY_THOUGHTS.items() if self._must_close and prompt.endswith(end)), "")

    def honours(self, effort: str) -> bool:
        if effort in EFFORTS:
            return bool(self._levels or self._flags)
        if effort == "on":
            return bool(self._switches or self._levels or self._can_close)
        return self._can_close or not self._must_close
