"""`--model random:SHAPE`: the built-in shapes and their tokenizer. Imports no torch.

A shape is a model folder in this package that holds only a config.json. `135m` is the shape of SmolLM2-135M, and
`8b` that of Llama-3.1-8B. `engine/random_weights.py` makes the weights.
"""

import itertools
import json
import string
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, quoted

PREFIX = "random:"
SHAPES = ("tiny", "135m", "8b")

_FOLDER = Path(__file__).resolve().parent / "random_shapes"
_START, _END = "<|im_start|>", "<|im_end|>"  # ids 256 and 257, as the configs say
_SPACE = "\u0120"  # in the byte-level alphabet
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)


def shape_folder(model: str) -> Path:
    """The folder of `random:SHAPE`."""
    if (shape := model.removeprefix(PREFIX).lower()) not in SHAPES:
        raise SetupError(f"--model {quoted(model)} is not one of {', '.join(PREFIX + shape for shape in SHAPES)}")
    return _FOLDER / shape


def is_random(folder: Path) -> bool:
    return folder.resolve().parent == _FOLDER


def built_in_tokenizer(folder: Path) -> Any:
    """A byte-level BPE with a token for every id of the shape: bytes, two special tokens, then runs of letters."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocab_size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _START, _END]
    merges = _merges(vocab_size - len(tokens))
    tokens += [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_START, eos_token=_END, chat_template=_CHAT_TEMPLATE
    )


def _merges(count: int) -> list[tuple[str, str]]:
    letters = string.ascii_lowercase
    starts = [_SPACE + letter for letter in letters]
    pairs = [first + second for first in letters for second in letters]
    sides = [(_SPACE, letters), (letters, letters), (starts, letters), (starts, pairs), (pairs, pairs)]
    merges = ((left, right) for lefts, rights in sides for left in lefts for right in rights)
    return list(itertools.islice(merges, count))
