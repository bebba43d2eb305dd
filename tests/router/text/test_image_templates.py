"""Chats with images in real templates, and the places of a prompt before and after its images are expanded."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvtier.core.keys import Key, block_keys, pack_tokens
from kvtier.core.media import image_extras
from kvtier.fairness.tenant_cache import CachePartition
from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.readers import READERS
from kvtier_router.images.expansion import Expansion, PromptImage, PromptImages
from kvtier_router.request import Image
from kvtier_router.text.key_cache import KeyCache
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import templates, tiny
from tests.pictures import picture, user

CAT, DOG = picture(1), picture(2)
SYSTEM, ANSWER = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "A cat."}
VISION = ["smolvlm", "idefics3", "llava_next", "gemma3", "gemma4_v10", "qwen2_5_vl", "qwen3_vl", "qwen3_5_think",
          "mistral_medium_3_5", "lfm2_2_5_vl", "glm5_3_flash"]  # fmt: skip
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def tokenizer_of(template, placeholder="", special=()):
    (backend := tiny.byte_tokenizer()).add_special_tokens(list(special))
    return ModelTokenizer(backend.to_str(), template, SPECIAL, max_images=9, image_placeholder=placeholder)


def rendered(tokenizer, *messages):
    (request,) = READERS["/v1/chat/completions"]({"messages": list(messages)}).requests
    files = [request.images[marker].data for marker in tokenizer.image_markers(request.prompt)]
    return tokenizer.decode_all(tokenizer.chat_ids(request.prompt)), files


def calls(*ids):
    made = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "tool_calls": made}


def result(call_id, *items):
    return user(*items) | {"role": "tool", "tool_call_id": call_id}


def as_vllm_gives_it(message):
    parts = message["content"] if isinstance(message["content"], list) else user(message["content"])["content"]
    return message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in parts]}


@pytest.mark.parametrize("name", VISION)
def test_a_template_gets_a_chat_as_from_vllms_server_with_images_or_without(name):
    tokenizer, template = tokenizer_of(templates.real(name), "<i>"), _compile_jinja_template(templates.real(name))
    for messages, files in [
        ([SYSTEM, user("Look: ", CAT, " Well?"), ANSWER, user(DOG, CAT), ANSWER, user("So?")], [CAT, DOG, CAT]),
        ([SYSTEM, user("Hi")], []),
    ]:
        theirs = template.render(messages=list(map(as_vllm_gives_it, messages)), add_generation_prompt=True, **SPECIAL)
        assert rendered(tokenizer, *messages) == (theirs, files)


def test_a_template_that_takes_only_strings_gets_numbered_placeholders_before_the_text():
    tokenizer = tokenizer_of(tiny.CHAT_TEMPLATE, "<|image_{number}|>")
    text, _ = rendered(tokenizer, user("A", CAT, "B"), ANSWER, user(DOG))
    assert text.startswith("<s>user\n<|image_1|>\nA\nB</s><s>assistant\nA cat.</s><s>user\n<|image_2|></s>")
    with pytest.raises(Refusal, match=r"cannot read '<.image_' as plain text"):
        rendered(tokenizer, user("<|image_1|>", CAT))


def test_a_placeholder_that_is_a_special_token_comes_only_from_an_image():
    tokenizer = tokenizer_of(tiny.CHAT_TEMPLATE, "<image>", ["<image>"])
    (request,) = READERS["/v1/chat/completions"]({"messages": [user("<image>", CAT)]}).requests
    assert tokenizer.chat_ids(request.prompt).count(tokenizer.added_tokens["<image>"]) == 1
    assert len(tokenizer.image_markers(request.prompt)) == 1


def test_images_follow_the_results_if_a_template_shows_none_in_them():
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '<i>' if p.type == 'image' and m.role == 'user' else p.text }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    text, files = rendered(tokenizer_of(template), user("Go"), calls("a", "b"), result("a", "1", CAT), result("b", DOG))
    assert (text, files) == ("[user]Go[assistant][tool]1[tool][user]<i><i>", [CAT, DOG])


def test_images_keep_to_their_results_where_those_are_put_in_the_order_of_the_calls():
    messages = [user("Go"), calls("a", "b"), result("b", "second", DOG), result("a", "first", CAT)]
    text, files = rendered(tokenizer_of(templates.real("llama3_1"), "<i>"), *messages)
    assert text.index("first") < text.index("second") and files == [CAT, DOG]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_think"])
def test_an_image_that_a_template_would_leave_out_is_refused(name):
    with pytest.raises(Refusal, match="no image in a system message"):
        rendered(tokenizer_of(templates.real(name)), user("Logo:", CAT) | {"role": "system"}, user("Hi"))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1, max_size=4), st.integers(0, 5))
def test_an_expansion_fits_a_longer_prompt_and_maps_every_place_in_the_text(sizes, tail):
    before, after, places, pairs = [], [], [], []
    for text, length in [*sizes, (tail, 0)]:
        for _ in range(text):
            pairs.append((len(before), len(after)))
            before, after = [*before, 10 + len(before)], [*after, 10 + len(before)]
        pairs.append((len(before), len(after)))
        if length:
            places.append((len(after), length))
            before, after = [*before, 1], after + [2] * length
    expansion = Expansion.between(pack_tokens(before), pack_tokens(after), places, 0)
    images = PromptImages.of([Image(b"", b"")] * len(places), pack_tokens(before), expansion)
    assert expansion.apply(pack_tokens([*before, 7])) == pack_tokens([*after, 7])
    assert expansion.unexpanded_bytes == 4 * (len(before) - max(tail - 1, 0))
    assert [(images.to_unexpanded(new), images.to_expanded(old)) for old, new in pairs] == pairs


@given(st.lists(st.tuples(st.integers(0, 140), st.integers(1, 70), st.integers(0, 1)), max_size=6), st.integers(0, 1))
def test_the_cache_of_keys_tells_apart_prompts_that_differ_only_in_an_image(variants, lookahead):
    cache, root, packed = KeyCache(), Key(bytes(32)), pack_tokens([0] * 210)
    for offset, length, content in variants * 2:
        images = [PromptImage(bytes([content]), b"", offset, length)]
        expected = block_keys(root, packed, 2, image_extras(root, images, 2, lookahead), lookahead)
        assert cache.block_keys(CachePartition(b"s", "acme"), root, packed, 2, lookahead, images) == expected
