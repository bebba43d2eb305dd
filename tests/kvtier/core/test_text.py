import pytest

from kvtier.core.errors import SetupError
from kvtier.core.text import read_text

TEXT = "name: Zoë 東京\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_in_every_unicode_encoding(tmp_path, encoding):
    (path := tmp_path / "a").write_bytes(TEXT.encode(encoding))
    assert read_text(path, "config") == TEXT


def test_another_encoding_is_refused_with_the_file_and_the_byte(tmp_path):
    (path := tmp_path / "a").write_bytes("name: Zoë\n".encode("cp1252"))
    with pytest.raises(SetupError, match=rf"the config {path} is not UTF-8 text \(at byte 8\)"):
        read_text(path, "config")
