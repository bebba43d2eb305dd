"""Images in a template's terms, as vLLM's own server gives them: parts of a content, or placeholders in text."""

import itertools
from collections.abc import Callable

from kvtier.runtime.refusal import invalid
from kvtier_router.images.inline import MARKER
from kvtier_router.request import Json

PROBE_MARKER = "\U0010fff0" + "a" * 32 + "\U0010fff1"
_NUMBER = "{number}"


def as_parts(message: Json, *, with_images: bool) -> Json:
    parts: list[Json] = []
    for text in MARKER.split(message["content"]) if with_images else [message["content"]]:
        parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
    return message | {"content": parts[1:] or [{"type": "text", "text": ""}]}


def has_image(message: Json) -> bool:
    return bool(MARKER.search(message["content"]))


def shows_images(render: Callable[[str], str]) -> bool:
    """Whether a template writes something for an image part, other than the part itself. `render` takes a content."""
    one, two = render("TEXT" + PROBE_MARKER), render("TEXT" + 2 * PROBE_MARKER)
    return "TEXT" in one and len(two) > len(one) and two.count("type") == one.count("type")


def after_results(messages: list[Json]) -> list[Json]:
    """For a template that shows no image in a tool's result: they follow the results, in a message of the user."""
    moved = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and (markers := "".join(MARKER.findall("".join(each["content"] for each in run)))):
            run = [each | {"content": MARKER.sub("", each["content"])} for each in run]
            run.append({"role": "user", "content": markers})
        moved += run
    return moved


def refuse_in(role: str, messages: list[Json]) -> None:
    if any(message["role"] == role and has_image(message) for message in messages):
        raise invalid(f"the model's chat template shows no image in a {role} message; put it in a user message")


def images_first(message: Json, placeholder: str) -> Json:
    """For a template that takes only strings. Without a placeholder, the model's processor places the images."""
    if not (markers := MARKER.findall(message["content"])):
        return message
    texts = filter(None, MARKER.split(message["content"]))
    return message | {"content": "\n".join([*markers, *texts]) if placeholder else "".join(markers) + "\n".join(texts)}


def with_placeholders(text: str, placeholder: str) -> str:
    """After rendering, so that they are not taken for the user's text."""
    numbers = itertools.count(1)
    return MARKER.sub(lambda _: placeholder.replace(_NUMBER, str(next(numbers))), text)


def spelling(placeholder: str) -> str:
    """What every placeholder starts with."""
    return placeholder.partition(_NUMBER)[0].strip()
