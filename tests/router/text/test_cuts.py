import json
import random

import pytest

from kvtier_router.text.cuts import find_cuts
from tests.router.text.tokenizer_kinds import CUTTABLE, UNKNOWN, make_tokenizer, tricky_text


def cuts_of(tokenizer):
    return find_cuts(
        json.loads(tokenizer.to_str()), tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    )


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", CUTTABLE)
def test_cutting_at_every_allowed_place_changes_no_token(kind):
    cut_count = 0
    for seed in range(60):
        rng = random.Random(seed)
        tokenizer = make_tokenizer(kind, rng)
        cuts = cuts_of(tokenizer)
        for _ in range(10):
            text = tricky_text(rng, 120)
            parts = [part for _, part in cuts.parts(text, 1)]
            cut_count += len(parts) - 1
            assert [token for part in parts for token in ids(tokenizer, part)] == ids(tokenizer, text), (seed, parts)
    assert cut_count > 500


@pytest.mark.parametrize("kind", UNKNOWN)
def test_a_tokenizer_with_an_unknown_stage_is_never_cut(kind):
    assert list(cuts_of(make_tokenizer(kind)).parts("the end, the end", 1)) == [(0, "the end, the end")]


def test_text_without_spaces_is_cut_at_its_punctuation():
    assert [part for _, part in cuts_of(make_tokenizer("qwen")).parts("中文，中文。", 1)] == ["中文", "，中文", "。"]


@pytest.mark.parametrize("chars", range(65_534, 65_540))
def test_a_cut_is_found_after_a_long_stretch_without_any(chars):
    parts = cuts_of(make_tokenizer("llama2")).parts("7" * chars + "\u0416 the", 1)
    assert [start for start, _ in parts] == [0, chars + 2]
