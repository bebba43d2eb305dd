"""vLLM's multimodal processor, run one image at a time, so that other tenants can pass between two. Its calls block."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.parse import parse_mm_uuids
from vllm.utils.jsontree import json_iter_leaves
from vllm.utils.torch_utils import set_default_torch_num_threads

from kvtier.core.errors import one_line
from kvtier.core.units import GIB, format_bytes
from kvtier_workers import messages as m
from kvtier_workers.vllm.worker.image_files import MAX_PIXELS, load_image, pixels_in

log = logging.getLogger(__name__)

_IMAGE = "image"
_ODD_INDEX = 987_654
_TOKEN_BYTES = 64  # of a placeholder, as Python objects
_TOGETHER_BYTES = GIB


@dataclass(frozen=True, slots=True)
class ProcessedImage:
    """`entries` is what vLLM would cache: by its name for the image, the tensors and the edits to a prompt."""

    entries: dict[str, tuple[Any, Any]]
    tokens: int
    size_bytes: int

    def __len__(self) -> int:
        return self.size_bytes

    def without_tensors(self) -> "ProcessedImage":
        return replace(self, entries={name: (None, edits) for name, (_, edits) in self.entries.items()})


class _OneCallCache:
    """What vLLM's processor needs of its cache. vLLM's own has no tenants, and may evict between two calls."""

    def __init__(self, entries: dict[str, tuple[Any, Any]]) -> None:
        self.entries = entries

    def is_cached(self, names: list[str]) -> list[bool]:
        return [name in self.entries for name in names]

    def get_cached_item(self, name: str) -> tuple[Any, Any] | None:
        return self.entries.get(name)

    def get_and_update_item(self, entry: tuple[Any, Any], name: str) -> tuple[Any, Any]:
        return self.entries.setdefault(name, entry)

    def touch_sender_cache_item(self, name: str) -> None:
        """Nothing is evicted."""

    def release_sender_touches(self) -> None:
        """Nothing was held."""


class ImageProcessor:
    def __init__(self, processor: Any, model_config: Any) -> None:
        self._processor = processor
        self._tokenizer = processor.info.get_tokenizer()
        self._special_ids = frozenset(self._tokenizer.all_special_ids)
        options = model_config.multimodal_config.limit_per_prompt
        self._one_image_prompt = processor.get_dummy_inputs(model_config.max_model_len, {_IMAGE: 1}, options).prompt
        self.input = m.ImageInput(processor.info.allowed_mm_limits[_IMAGE], _placeholder(model_config))

    @classmethod
    def of(cls, processor: Any, model_config: Any) -> "ImageProcessor | None":
        """None if the model takes no images."""
        if processor is None or not processor.info.allowed_mm_limits.get(_IMAGE):
            return None
        try:
            return cls(processor, model_config)
        except Exception as error:  # each model has its own code here, and text must be served all the same
            log.warning("this worker takes no images, for the model's processor fails: %s", one_line(error)[:300])
            return None

    def process(self, image_id: str, data: bytes) -> ProcessedImage:
        """A ValueError completes "the image ..."."""
        pixels, cache = load_image(data), _OneCallCache({})
        try:
            (place,) = self._apply(self._one_image_prompt, [image_id], [pixels], cache)["mm_placeholders"][_IMAGE]
        except Exception as error:
            raise ValueError(f"is refused by the model's processor: {_reason(error)}") from None
        leaves = json_iter_leaves([item.get_data() for item, _ in cache.entries.values()])
        size_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves) + place.length * _TOKEN_BYTES
        return ProcessedImage(cache.entries, place.length, size_bytes)

    def expand(self, prompt: list[int], ids: list[str], processed: list[ProcessedImage], files: list[bytes]) -> Any:
        """vLLM's input for the prompt, with the images under these ids."""
        cache = _OneCallCache({name: entry for image in processed for name, entry in image.entries.items()})
        try:
            result = self._apply(prompt, ids, [None] * len(ids), cache)
        except Exception:
            result = self._apply_together(prompt, ids, files, sum(image.size_bytes for image in processed))
        self._check_text(prompt, result)
        result["mm_hashes"] = {_IMAGE: ids}  # vLLM versions decorate them in their own ways
        return result

    def _apply_together(self, prompt: list[int], ids: list[str], files: list[bytes], size_bytes: int) -> Any:
        """A few processors pass over the cache, since they treat an image differently beside others."""
        if sum(map(pixels_in, files)) > 2 * MAX_PIXELS or size_bytes > _TOGETHER_BYTES:
            raise ValueError(
                f"this model reads a prompt's images at once, so they may have {2 * MAX_PIXELS:,} pixels, "
                f"and {format_bytes(_TOGETHER_BYTES)} once processed"
            )
        try:
            return self._apply(prompt, ids, list(map(load_image, files)), None)
        except Exception as error:
            raise ValueError(f"the model's processor cannot place the images in this chat: {_reason(error)}") from None

    def _apply(self, prompt: list[int], ids: list[str], images: list[Any], cache: _OneCallCache | None) -> Any:
        with set_default_torch_num_threads():
            items = self._processor.info.parse_mm_data({_IMAGE: images})
            return self._processor(list(prompt), items, parse_mm_uuids({_IMAGE: ids}), cache=cache)

    def _check_text(self, prompt: list[int], result: Any) -> None:
        """Some processors decode a prompt and tokenize it again, which makes a special token of its spelling."""
        tokens = result["prompt_token_ids"]
        gained = Counter(tokens)
        gained.subtract(prompt)
        for place in result["mm_placeholders"][_IMAGE]:
            gained.subtract(tokens[place.offset : place.offset + place.length])
        for token_id in self._special_ids.intersection(+gained):
            spelling = self._tokenizer.decode([token_id])
            if self._tokenizer.decode(prompt).count(spelling) > prompt.count(token_id):
                raise ValueError(f"beside an image, this model cannot read {spelling!r} as plain text; leave it out")


def _placeholder(model_config: Any) -> str:
    text: str = get_model_cls(model_config).get_placeholder_str(_IMAGE, _ODD_INDEX) or ""
    return text.replace(str(_ODD_INDEX), "{number}")


def _reason(error: Exception) -> str:
    return one_line(error)[:300] or type(error).__name__
