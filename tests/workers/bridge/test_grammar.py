import pytest
from llguidance import LLMatcher

from kvtier_workers.bridge.grammar import GrammarError, Grammars
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()
CONTROLS = ["<tool_call>", "[THINK]", '<|"|>', "◁think▷"]
TOKENIZER.add_tokens([*CONTROLS, "   ", "word"])
GRAMMARS = Grammars(TOKENIZER.to_str(), TOKENIZER.get_vocab_size() + 3)
TEXT = "/(?s:.*)/"


def named(token):
    return f"<[{TOKENIZER.token_to_id(token)}]>"


def after(lark, *tokens, stops=()):
    grammar = GRAMMARS.compile(LLMatcher.grammar_from_lark(lark), map(TOKENIZER.token_to_id, ["</s>", *stops]))
    for token in map(TOKENIZER.token_to_id, tokens):
        assert grammar.allowed()[token]
        grammar.consume(token)
    return grammar


def allowed(grammar, **options):
    return {TOKENIZER.id_to_token(token) for token in grammar.allowed(**options).nonzero()[0]}


def added(grammar):
    return {token for token in allowed(grammar) if len(token) > 1}


def test_text_and_json_take_added_words_and_whitespace_but_no_control_token():
    assert added(after(f"start: {TEXT}")) == {"   ", "word", "</s>"}
    assert added(after('start: %json {"type": "string"}', '"')) == {"   ", "word"}


@pytest.mark.parametrize("token", [*CONTROLS, "<s>", "word"])
def test_a_named_token_is_allowed_where_it_is_named_and_is_never_free_text(token):
    lark = f'start: head {TEXT} {named(token)} %json {{"type": "string"}}\nhead[lazy]: /(?s:.*)!/'
    assert token not in allowed(after(lark, "a"))
    assert added(after(lark, "!", "a")) == {token, "   ", "word"}
    assert allowed(after(lark, "!", "a", token)) == {'"'}
    assert token not in allowed(after(lark, "!", token, '"'))


@pytest.mark.parametrize("token", ["<s>", "</s>", "<tool_call>", "[THINK]"])
def test_fixed_text_is_spelled_even_if_the_grammar_names_its_token_elsewhere(token):
    lark = f'start: "{token}" {named(token)}'
    assert allowed(after(lark)) == {token[0]}
    assert allowed(after(lark, *token)) == {token}


def test_an_end_token_that_is_named_is_allowed_only_there():
    lark = f'start: "a" {named("</s>")} | "b" {named("<s>")} | "a" "c"'
    assert allowed(after(lark, stops=["<s>"])) == {"a", "b"}
    assert allowed(after(lark, "a", stops=["<s>"])) == {"</s>", "c"}
    assert allowed(after(lark, "a", stops=["<s>"]), may_end=False) == {"c"}
    assert allowed(after(lark, "b", stops=["<s>"]), may_end=False) == {"<s>"}


def test_a_stop_token_is_allowed_only_in_a_complete_answer():
    assert allowed(after("start: /[ab]{2}/", "a", stops=["b"])) == {"a"}
    assert allowed(after("start: /[ab]{2}/", "a", "a", stops=["b"])) == {"b", "</s>"}
    assert allowed(after('start: "word"', stops=["word"])) == {"w"}
    with pytest.raises(GrammarError, match="allows no token"):
        after('start: "b"', stops=["b"]).allowed()


def test_a_draft_can_be_checked_and_taken_back():
    lark, draft = f'start: {TEXT} {named("[THINK]")} "x"', ["a", "[THINK]", "x", "</s>"]
    ids = list(map(TOKENIZER.token_to_id, draft))
    assert (after(lark).count_valid(ids), after(lark).count_valid([ids[1], ids[0]])) == (3, 1)
    for count in range(1, 5):
        (grammar := after(lark, *draft)).take_back(count)
        assert allowed(grammar) == allowed(after(lark, *draft[:-count]))
