"""The kinds of files that cameras, scanners and browsers make."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from kvtier_workers.vllm.worker.image_files import load_image

RED, BLUE, GREY, WHITE = (200, 30, 30), (0, 0, 255), (64, 64, 64), (255, 255, 255)
WIDE, TALL = (40, 20), (20, 40)
PHOTO = Image.new("RGB", WIDE, RED)
SCAN = Image.fromarray(np.full(WIDE[::-1], 0x4000, np.uint16))
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6
FRAMES = {"save_all": True, "append_images": [Image.new("RGB", WIDE, BLUE)]}
FILES = {
    "a turned photo": (PHOTO, "JPEG", {"exif": TURNED}, TALL, RED),
    "a phone's photo with a second picture": (PHOTO, "MPO", FRAMES, WIDE, RED),
    "CMYK": (PHOTO.convert("CMYK"), "JPEG", {}, WIDE, RED),
    "transparent": (Image.new("RGBA", WIDE), "PNG", {}, WIDE, WHITE),
    "transparent grey": (Image.new("LA", WIDE), "PNG", {}, WIDE, WHITE),
    "a palette": (PHOTO.quantize(), "PNG", {}, WIDE, RED),
    "a transparent palette": (PHOTO.quantize(), "PNG", {"transparency": 0}, WIDE, WHITE),
    "16-bit grey": (SCAN, "PNG", {}, WIDE, GREY),
    "turned 16-bit grey": (SCAN, "PNG", {"exif": TURNED}, TALL, GREY),
    "transparent 16-bit grey": (SCAN, "PNG", {"transparency": 0x4000}, WIDE, WHITE),
    "an animated GIF": (PHOTO, "GIF", FRAMES, WIDE, RED),
    "an animated WebP": (PHOTO, "WEBP", FRAMES, WIDE, RED),
    "an animated PNG": (PHOTO, "PNG", FRAMES, WIDE, RED),
}


@pytest.mark.parametrize("name", list(FILES))
def test_the_model_sees_what_a_viewer_shows(name):
    image, kind, options, size, colour = FILES[name]
    image.save(file := io.BytesIO(), kind, **options)
    pixels = load_image(file.getvalue())
    assert (pixels.mode, pixels.size) == ("RGB", size)
    assert pixels.getpixel((3, 3)) == pytest.approx(colour, abs=3)
