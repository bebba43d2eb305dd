"""From the place where two prompts diverge to the fix that would let them go on together."""

from kvtier_tools.lint.diagnosis.census import Census
from kvtier_tools.lint.diagnosis.divergence import Divergence, Proposal
from kvtier_tools.lint.diagnosis.moves import changed_value, dynamic_text, goes_on_alike, is_field
from kvtier_tools.lint.diagnosis.order import chunk_order, key_order, message_order, tool_order
from kvtier_tools.lint.diagnosis.respelling import punctuation, whitespace


def diagnose(where: Divergence, census: Census, prompt: int) -> Proposal | None:
    new, old = where.new.section, where.old.section
    if (new.part, new.tool) != (old.part, old.tool):
        return tool_order(where)
    if fix := message_order(where):
        return Proposal(fix, where)
    if not where.shares_more:
        return None
    if fix := key_order(where) or whitespace(where) or punctuation(where):
        return Proposal(fix, where)
    value = changed_value(where)
    if value and is_field(value):
        return value
    if chunks := chunk_order(where):
        return chunks
    return value if value and goes_on_alike(value) else dynamic_text(where, census, prompt)
