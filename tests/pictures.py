"""Image files for tests, and the parts in which each API carries them."""

import base64
import io
import random

from PIL import Image


def picture(seed, size=(48, 32), kind="PNG", mode="RGB", **options):
    image = Image.frombytes(mode, size, random.Random(seed).randbytes(size[0] * size[1] * len(mode)))
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat_part(item, **more):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image_url", "image_url": {"url": url(item), **more}}


def response_part(item, **more):
    if isinstance(item, str):
        return {"type": "input_text", "text": item}
    return {"type": "input_image", "image_url": url(item), **more}


def block(item, **more):
    if isinstance(item, str):
        return {"type": "text", "text": item, **more}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(item).decode()}
    return {"type": "image", "source": source, **more}


def user(*items, part=chat_part):
    return {"role": "user", "content": list(map(part, items))}
