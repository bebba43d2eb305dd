import pytest

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import locked, read_secret, secret_file


def test_a_secret_is_made_once_and_is_private(tmp_path):
    path = secret_file(tmp_path / "new", "salt-secret")
    first = read_secret(path)
    assert read_secret(secret_file(tmp_path / "new", "salt-secret")) == first
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("saved", [b"%s", b"%s\r\n", b"\xef\xbb\xbf%s\n"])
def test_how_an_editor_saves_a_secret_does_not_change_it(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved % (b"k" * 32))
    assert read_secret(tmp_path / "secret") == "k" * 32


@pytest.mark.parametrize("saved", [b"", b"short", b"\xff" * 32, b"a" * 16 + b"\n" + b"b" * 16])
def test_a_weak_or_broken_secret_is_refused(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    with pytest.raises(SetupError, match="one line of at least 16"):
        read_secret(tmp_path / "secret")


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(SetupError, match="in use"), locked(tmp_path):
        pass
    with locked(tmp_path) as fd:
        assert fd >= 0
