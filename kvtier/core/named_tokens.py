"""The tokens that an llguidance grammar names, such as `<[151657]>` or `<|end|>`, as opposed to text that it spells."""

import json
import re

# Strings, comments and regular expressions are matched only to pass over them. A schema's text is all in strings.
_LEXEMES = re.compile(r'"(?:[^"\\]|\\.)*+"|(?:#|//).*|/(?:[^/\\]|\\.)++/|(<[^<>\s]++>)')
_RANGES = re.compile(r"<\[([\d,-]+)\]>")


def token_names(grammar: str) -> set[str]:
    """As they are written, in a grammar that is Lark or llguidance's JSON form."""
    if "<" not in grammar:
        return set()
    parts = json.loads(grammar)["grammars"] if grammar.lstrip().startswith("{") else [{"lark_grammar": grammar}]
    return {name for part in parts for name in _LEXEMES.findall(part.get("lark_grammar") or "") if name}


def named_token_ids(grammar: str, added_tokens: dict[str, int], vocab_size: int) -> set[int]:
    """A wildcard or a negated range names no token."""
    ids: set[int] = set()
    for name in token_names(grammar):
        if ranges := _RANGES.fullmatch(name):
            for first, _, last in (part.partition("-") for part in ranges[1].split(",") if part):
                ids.update(range(int(first), min(int(last or first) + 1, vocab_size)))
        elif added_tokens.get(name, vocab_size) < vocab_size:
            ids.add(added_tokens[name])
    return ids
