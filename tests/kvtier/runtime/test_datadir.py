import os
import stat

import pytest

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import locked, read_disk_secrets, read_secret, remove_file, secret_file, write_whole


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


def test_every_new_or_removed_name_is_synced_with_its_folder(tmp_path, monkeypatch):
    durable, fsync = {}, os.fsync

    def note(fd):
        fsync(fd)
        if stat.S_ISDIR((status := os.fstat(fd)).st_mode):
            durable[status.st_ino] = [entry.name for entry in os.scandir(fd)]

    def is_durable(path):
        return path.name in durable.get(path.parent.stat().st_ino, ())

    monkeypatch.setattr(os, "fsync", note)
    secret = secret_file(data_dir := tmp_path / "a/b", "salt-secret")
    assert all(map(is_durable, [secret, secret.parent, data_dir, data_dir.parent]))
    write_whole(marks := data_dir / "purges.json", b"[]")
    assert is_durable(marks)
    remove_file(marks)
    assert not is_durable(marks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_gives_its_keys_in_order_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(f"\r\n {'b' * 32}\t\r\n\r\n{'a' * 64}\r{'b' * 32}".encode(encoding))
    assert read_disk_secrets(tmp_path / "keys") == ["b" * 32, "a" * 64]


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (b"\n", "is empty"),
        (b"\xff" * 32, "is not text"),
        (b"k" * 32 + b"\nshort", "line 2 of"),
        (b"#" + b"k" * 32, "line 1 of"),
        (b"the key that production has used since May\n" + b"k" * 32, "line 1 of"),
        (b"".join(b"%032d\n" % number for number in range(17)), "limit of 16 keys"),
        (b"k" * 70_000, "65,536 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_key_file_is_refused_without_showing_a_key(tmp_path, saved, reason):
    (tmp_path / "keys").write_bytes(saved)
    with pytest.raises(SetupError, match=reason) as refusal:
        read_disk_secrets(tmp_path / "keys")
    assert "k" * 8 not in str(refusal.value)
