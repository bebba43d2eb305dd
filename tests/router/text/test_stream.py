import cProfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvtier_router.text.stream import ByteDetokenizer, Detokenizer, StopFilter
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import tiny

BYTES = tiny.byte_tokenizer()
BYTE_MODEL = ModelTokenizer(BYTES.to_str(), "", {})


def sentencepiece():
    vocab = ["<s>", "▁a", "▁b", "c", *(f"<0x{byte:02X}>" for byte in "é猫".encode())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def pieces(tokenizer, tokens, before=()):
    detokenizer = Detokenizer(tokenizer.decode, before)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_tokenizer_whose_texts_depend_on_neighbours_gets_no_table_of_them():
    assert ModelTokenizer(sentencepiece().to_str(), "", {}).token_texts is None


def test_a_character_comes_out_whole_as_soon_as_its_last_byte_is_in():
    assert pieces(BYTES, BYTES.encode("a猫🙂").ids) == ["a", "", "", "猫", "", "", "", "🙂", ""]


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 1), max_size=40))
def test_any_bytes_stream_to_the_text_that_decoding_them_at_once_gives(tokens):
    assert "".join(pieces(BYTES, tokens)) == BYTES.decode(tokens)


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 1) | st.sampled_from(BYTES.encode("é猫🙂").ids), max_size=40))
def test_tokens_that_stand_for_bytes_stream_alike_without_their_neighbours(tokens):
    detokenizer = ByteDetokenizer(BYTE_MODEL.decode, BYTE_MODEL.token_texts)
    assert [*map(detokenizer.add, tokens), detokenizer.flush()] == pieces(BYTES, tokens)


@given(st.lists(st.sampled_from([[0], [1], [2], [3], [4, 5], [6, 7, 8]])), st.sampled_from([[], [1], [1, 0], [4, 5]]))
def test_spaces_and_byte_tokens_of_sentencepiece_survive(words, before):
    tokenizer, tokens = sentencepiece(), [token for word in words for token in word]
    assert tokenizer.decode(before) + "".join(pieces(tokenizer, tokens, before)) == tokenizer.decode(before + tokens)


@given(st.lists(st.text("ab猫", max_size=4)), st.lists(st.text("ab猫", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_however_it_is_split(parts, stops):
    whole = "".join(parts)
    ends = [(end, end - len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)]
    stream, sent = StopFilter(stops), ""
    for part in parts:
        sent += "" if stream.matched else stream.add(part)
    assert sent + stream.flush() == (whole[: min(ends)[1]] if ends else whole)
    assert bool(stream.matched) == bool(ends)


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("ab", min_size=3, max_size=6), min_size=1, max_size=3))
def test_after_each_part_exactly_the_longest_beginning_of_a_stop_string_is_held_back(parts, stops):
    stream, whole, sent = StopFilter(stops), "", ""
    for part in parts:
        whole, sent = whole + part, sent + stream.add(part)
        if stream.matched:
            break
        assert len(sent) == min(at for at in range(len(whole) + 1) if any(s.startswith(whole[at:]) for s in stops))


@pytest.mark.parametrize(("text", "sent"), [("the EN", "the "), ("the EX", "the EX")])
def test_only_what_may_begin_a_stop_string_is_held_back(text, sent):
    assert StopFilter(["END"]).add(text) == sent


def test_the_work_for_a_character_does_not_grow_with_the_stop_strings():
    def calls(stops):
        stream, profile = StopFilter(stops), cProfile.Profile()
        profile.runcall(lambda: [stream.add(part) for part in ["a"] * 3000 + ["b", "a" * 1023] * 3])
        return sum(entry.callcount for entry in profile.getstats())

    many = ["a" * (1022 - number) + "c" + "a" * number + "a" for number in range(64)]
    assert calls(many) < 2 * calls(["aca"])


def test_of_stop_strings_that_end_together_the_longest_counts():
    stream = StopFilter(["c", "bc", "abc", "xabcd"])
    assert (stream.add("xab") + stream.add("cd"), stream.matched) == ("x", "abc")
