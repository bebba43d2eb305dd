"""JSON Schemas to the grammars that workers enforce."""

from typing import Any

from llguidance import LLMatcher

from kvtier_router.refusal import invalid


def json_grammar(schema: dict[str, Any]) -> str:
    """Refuses a schema that cannot be enforced. It can take a while, so keep it off the event loop."""
    grammar = LLMatcher.grammar_from_json_schema(schema)
    if problem := LLMatcher.validate_grammar(grammar):
        raise invalid(f"the JSON schema cannot be enforced: {problem[:300]}")
    return grammar
