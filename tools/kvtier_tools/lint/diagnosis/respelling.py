"""Whether two prompts diverge because they spell the same text differently."""

from kvtier_tools.lint.diagnosis.divergence import Divergence
from kvtier_tools.lint.fixes import Fix, Respell
from kvtier_tools.lint.prefixes import common_length
from kvtier_tools.lint.spelling import is_blank, narrow


def whitespace(where: Divergence) -> Fix | None:
    new, old = (side.text[where.at : where.at + 200] for side in (where.new, where.old))
    if not (is_blank(new[:1]) or is_blank(old[:1])):
        return None
    new, old = ("".join(char for char in text if not is_blank(char))[:4] for text in (new, old))
    return _lowest_level(where, "whitespace", 4) if list(map(narrow, new)) == list(map(narrow, old)) else None


def punctuation(where: Divergence) -> Fix | None:
    new, old = (side.text[where.at : where.at + 2].lstrip(" ")[:1] for side in (where.new, where.old))
    return _lowest_level(where, "punctuation", 2) if new != old and narrow(new) == narrow(old) else None


def _lowest_level(where: Divergence, kind: str, levels: int) -> Fix | None:
    """The gentlest respelling that takes both texts past the place."""
    before = max(0, where.at - 16)
    for level in range(levels):
        fix = Respell(kind, where.new.section.scope, level)
        new, old = (fix.edit(side.text[before : where.at + 200]) for side in (where.new, where.old))
        passed = len(fix.edit(where.new.text[before : where.at])) + (2 if kind == "punctuation" else 0)
        if new == old or len(new[: common_length(new, old)].rstrip()) > passed:
            return fix
    return Respell(kind, where.new.section.scope, 0) if kind == "punctuation" else None
