"""Small trained tokenizers with the configurations of real ones, and text that tries to trip them."""

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
ADDED = ["<s>", "</s>", "<|end|>", "[M]", "ab", "a b", "\u00e9 a", " b", "b,", ",a", "\n\n", "  ", "e\u0301", "a\u2581"]
ATOMS = [
    *ADDED,
    *["<|", "end", "|>", "<", ">", "s>", "the", "The", "a", "b", "e", "'s", "'", "ll", "1", "2345", "_"],
    *[" "] * 12,
    *["   ", "\n", "\r\n", "\t", "\u00a0", "\u2003", "\u2000", "\x1c", "\x85", "\u180e", "\u2581", "\x00"],
    *[",", ".", '"', "!", "/", "\u3002", "\uff0c", "\u4e2d", "\u304b", "\u3099", "\u1100", "\u1161"],
    *["\u0301", "\u0323", "\u0338", "\u00e9", "\u212a", "\u00a8", "\U0001f600", "\u200d"],
]


def tricky_text(rng, atoms):
    return "".join(rng.choices(ATOMS, k=atoms))


def _split(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)])


_REPLACE = normalizers.Replace(" ", "\u2581")
# name: (normalizer, pre-tokenizer)
BYTE_LEVEL = {
    "smollm2": (None, pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])),
    "prefix-space": (None, pre.ByteLevel(add_prefix_space=True)),
    "qwen": (normalizers.NFC(), _split(QWEN)),
    "llama3": (None, _split(LLAMA3)),
}
SENTENCEPIECE = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("\u2581"), _REPLACE]), None),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "metaspace-always": (None, pre.Metaspace(prepend_scheme="always", split=False)),
    "metaspace-split": (None, pre.Metaspace(prepend_scheme="first", split=True)),
    "gemma": (_REPLACE, pre.Split(" ", "merged_with_previous")),
}
UNKNOWN = {
    "other-pattern": (None, _split(r"\S+\s*|\s+")),
    "stripping": (normalizers.Strip(), pre.ByteLevel(add_prefix_space=False)),
}
CUTTABLE = [*BYTE_LEVEL, *SENTENCEPIECE]
KINDS = [*CUTTABLE, *UNKNOWN]


@functools.cache
def _trained(kind):
    """Trained without its pre-tokenizer's splits, so that merges span every boundary that a wrong cut could hit."""
    rng = random.Random(0)
    normalizer, splitter = (BYTE_LEVEL | SENTENCEPIECE | UNKNOWN)[kind]
    if kind in SENTENCEPIECE:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        tokenizer.normalizer = _REPLACE
        trainer = trainers.BpeTrainer(vocab_size=130, limit_alphabet=36, special_tokens=["<unk>"], show_progress=False)
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([tricky_text(rng, 6) for _ in range(3000)], trainer)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    config = json.loads(tokenizer.to_str())
    if kind in SENTENCEPIECE:
        if kind == "mistral":  # as transformers builds it
            config["model"]["unk_token"] = None
        for byte in range(256 if kind == "mistral" else 0xF0):  # for the others, an emoji is unknown
            config["model"]["vocab"][f"<0x{byte:02X}>"] = len(config["model"]["vocab"])
    return json.dumps(config)


def make_tokenizer(kind, rng=None, frame="<s> $A"):
    """With `rng`, it gets a few added tokens with random options."""
    tokenizer = Tokenizer.from_str(_trained(kind))
    for content in rng.sample(ADDED, rng.randint(0, 4)) if rng else []:
        options = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
        if content.isspace():  # the library itself panics where such a token overlaps what another has stripped
            continue
        tokenizer.add_tokens([AddedToken(content, **options)])
    tokenizer.add_special_tokens([name for name in ("<s>", "</s>") if name not in _added(tokenizer)])
    specials = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single=frame, special_tokens=specials)
    return tokenizer


def _added(tokenizer):
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}
