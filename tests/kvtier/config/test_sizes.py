import pytest

from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", Size(512 << 20)),
        ("2GB", Size(2 * 10**9)),
        (" 1.5 gib ", Size(3 << 29)),
        ("4Gi", Size(4 << 30)),
        ("0", Size(0)),
        ("4096tokens", Size(4096, in_tokens=True)),
        ("0.42M tokens", Size(420_000, in_tokens=True)),
    ],
)
def test_sizes_are_read_as_users_write_them(text, size):
    assert Size.parse(text) == size
    assert Size.parse(str(size)) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "1,5GB", "1e9", "5iB", "0.5", "999999TB", "１GB"])
def test_a_bad_size_is_named(text):
    with pytest.raises(ValueError, match=repr(text)):
        Size.parse(text)


def test_a_budget_is_never_exceeded_and_never_silently_off():
    assert Size(2999).blocks("--x", 32, 1000) == 2
    assert Size(33, in_tokens=True).blocks("--x", 32, 1000) == 2
    with pytest.raises(SetupError, match="--x is 512 B, less than one block"):
        Size(512).blocks("--x", 32, 1000)
