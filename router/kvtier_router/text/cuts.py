"""Where a text can be cut, so that its tokens are those of its parts, each tokenized alone.

That holds where no stage of the tokenizer acts across the cut: added tokens, normalizer, pre-tokenizer and model.
Stages are allow-listed, each with its reason. A tokenizer with any other stage gets no cuts.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_Config = dict[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# In these, and in ByteLevel's own pattern, no match goes on from a visible character to a space, or from a letter to
# one of _STOPS. None looks behind, and they look ahead only after whitespace.
_KNOWN_SPLITS = (_WORDS + r"\p{N}" + _REST, _WORDS + r"\p{N}{1,3}" + _REST)  # Qwen, Llama 3
_STOPS = '\n,."\u3001\u3002\uff0c'  # for text with few spaces, such as Chinese and compact JSON
_LETTERS = r"A-Za-z\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5"
_BLANKS = r"\s\u180e"  # the last one is whitespace in older Unicode tables

_META = "\u2581"  # SentencePiece's space
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _META}
_PREPEND = {"type": "Prepend", "prepend": _META}
_SEARCH_CHARS = 1 << 16  # a search holds the GIL


@dataclass(frozen=True, slots=True)
class Cuts:
    pattern: re.Pattern[str] | None = None  # matches the character after a cut
    dropped_chars: int = 0  # 1 if the tokenizer itself puts back the space that a part starts with

    def parts(self, text: str, min_chars: int) -> list[tuple[int, str]]:
        """Each part and where it starts. Texts with the same beginning have the same first parts."""
        parts, start = [], 0
        if self.pattern:
            search, dropped_chars, end, at = self.pattern.search, self.dropped_chars, len(text), min_chars
            while at < end:
                if match := search(text, at, at + _SEARCH_CHARS + 1):
                    cut = match.start()
                    parts.append((start, text[start:cut]))
                    start = cut + dropped_chars
                    at = start + min_chars
                else:
                    at += _SEARCH_CHARS
        parts.append((start, text[start:]))
        return parts


@dataclass(slots=True)
class _Rule:
    """Cut between a visible character and a space, or between a letter and a stop, with exceptions."""

    excluded: dict[str, set[str]]  # for each character that may follow a cut, those that may not precede it
    excluded_after_space: set[str] | None = None  # set if the space is dropped
    ascii_only: bool = False  # before the cut

    def cuts(self) -> Cuts:
        options = []
        for char, excluded in self.excluded.items():
            before = f"[^{_BLANKS}]" if char == " " else f"[{_LETTERS}]"
            option = f"{re.escape(char)}(?<={before}.)"
            if excluded:
                option += f"(?<![{_escaped(excluded)}].)"
            if self.ascii_only:
                option += "(?<=[!-~].)"
            if self.excluded_after_space is not None:
                option += f"(?=[^{_BLANKS}{_escaped(self.excluded_after_space)}])"
            options.append(option)
        if not options:
            return Cuts()
        return Cuts(re.compile("|".join(options), re.DOTALL), int(self.excluded_after_space is not None))


def find_cuts(config: _Config, normalize: Callable[[str], str]) -> Cuts:
    """`config` is a tokenizer as the `tokenizers` library writes it. The post-processor is the caller's concern."""
    normalizers = _stages(config["normalizer"], "normalizers")
    splitters = _stages(config["pre_tokenizer"], "pretokenizers")
    rule = _byte_level(normalizers, splitters) or _sentencepiece(normalizers, splitters, config["model"])
    if rule is None or config["model"].get("dropout"):
        return Cuts()
    for token in config["added_tokens"]:
        _protect(rule, token["content"], token)
        if token["normalized"] and normalizers:  # it is looked for in normalized text
            _protect(rule, normalize(token["content"]).replace(_META, " "), token)
            rule.ascii_only = True  # which the normalizer leaves as it is
    return rule.cuts()


def _stages(stage: _Config | None, members: str) -> list[_Config]:
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [inner for member in stage[members] for inner in _stages(member, members)]
    return [stage]


def _byte_level(normalizers: list[_Config], splitters: list[_Config]) -> _Rule | None:
    """The pattern ends a word at the cut, and the model sees one word at a time.

    NFC joins nothing to a space or a stop, and moves no mark across one. Digits joins only digits.
    """
    if normalizers not in ([], [{"type": "NFC"}]):
        return None
    match list(itertools.dropwhile(lambda stage: stage["type"] == "Digits", splitters)):
        case [{"type": "ByteLevel", "use_regex": True} as last]:
            pass
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel"} as last,
        ] if pattern in _KNOWN_SPLITS:
            pass
        case _:
            return None
    return _Rule({char: set() for char in (" " if last["add_prefix_space"] else " " + _STOPS)})


def _sentencepiece(normalizers: list[_Config], splitters: list[_Config], model: _Config) -> _Rule | None:
    """Metaspace prepends nothing to a part that starts with a space. Prepend always does, so the space is dropped."""
    rule = _Rule({" ": {_META}})
    match splitters:
        case [{"type": "Metaspace", "replacement": replacement} as only] if replacement == _META and not normalizers:
            if only["split"]:
                return rule
        case [] if normalizers == [_PREPEND, _REPLACE]:
            rule.excluded_after_space = {_META}
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if normalizers == [_REPLACE]:
            pass  # Gemma's Split finds no space left
        case _:
            return None
    # The model sees the whole text as one word. BPE cannot merge across a pair that none of its tokens contains.
    sees_words = any(model.get(name) for name in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
    if model["type"] != "BPE" or sees_words or _META not in model["vocab"]:
        return None
    stand_in = re.compile(f"(<0x..>|{re.escape(model['unk_token'] or '<unk>')}){_META}")
    for token in model["vocab"]:
        if _META in token[1:]:
            if stand_in.search(token):
                return None
            rule.excluded[" "].update(left for left, right in itertools.pairwise(token) if right == _META)
    # With nothing to stand in for it, a character that is not in the vocabulary vanishes, and its neighbours meet.
    has_bytes = model["byte_fallback"] and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    return rule if has_bytes or model["unk_token"] else None


def _protect(rule: _Rule, content: str, token: _Config) -> None:
    """Exclude the cuts that could change where this added token is found, or what it swallows.

    `lstrip` needs nothing: it stops at the visible character before a cut.
    """
    if not content:
        return
    for left, right in itertools.pairwise(content):
        if right in rule.excluded:
            rule.excluded[right].add(left)
    if token["single_word"]:
        rule.excluded.pop(content[0], None)
    # Prepend starts afresh after an added token, and adds nothing before one.
    if token["rstrip"] or token["single_word"] or rule.excluded_after_space is not None:
        for excluded in rule.excluded.values():
            excluded.add(content[-1])
    if rule.excluded_after_space is not None:
        rule.excluded_after_space.update(content.lstrip(" ")[:1])  # a space at its start may be the dropped one
        if content == " ":
            rule.excluded.clear()


def _escaped(chars: Iterable[str]) -> str:
    return "".join(map(re.escape, sorted(chars)))
