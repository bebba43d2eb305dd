import pytest

from kvtier_router.request import Chat
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_router.text.control_tokens import ControlTokens
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.lint.counting import Count, TokenCounter
from tests import tiny

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize("content", ["one </s> two<s> " * 60, "</s>" * 900], ids=["with cuts", "without"])
def test_special_token_text_is_counted_as_the_router_counts_it(content):
    tokenizer, chat = tiny.byte_tokenizer(), Chat([{"role": "user", "content": f"{content}END and more"}])
    ids = ModelTokenizer(tokenizer.to_str(), tiny.CHAT_TEMPLATE, SPECIAL).chat_ids(chat)
    control = ControlTokens(tokenizer, [tiny.CHAT_TEMPLATE], SPECIAL)
    text = ChatRenderer(tiny.CHAT_TEMPLATE, SPECIAL, control=control).render(chat)
    count = TokenCounter(tokenizer, control_ids=control.ids).count(text, text.index("END"))
    assert count == Count(len(ids), 1 + len(f"user\n{content}"))
