import gzip
import json

import pytest

from kvtier.core.errors import SetupError
from kvtier_tools.traces import source
from kvtier_tools.traces.rows import Row
from kvtier_tools.traces.source import load_trace

FIRST = {"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [0, 1]}
SECOND = {"timestamp": 250, "input_length": 1024, "output_length": 9, "hash_ids": [0, 2]}


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_trace(str(path))

    return load


PLAIN = lines(FIRST, SECOND)
FORMS = {
    "no last newline": PLAIN.strip(),
    "joined files with marks": lines(FIRST).encode("utf-8-sig") + lines(SECOND).encode("utf-8-sig"),
    "CRLF and blank lines": "\r\n" + PLAIN.replace("\n", "\r\n \r\n"),
    "UTF-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode("utf-16"), mtime=0),
    "an array": json.dumps([FIRST, SECOND], indent=2) + "\n",
    "extra fields": PLAIN.replace("{", '{"user": "Zoë", '),
    "decimal points": lines(FIRST, SECOND | {"input_length": 1024.0, "output_length": 9.0, "hash_ids": [0.0, 2.0]}),
    "out of order": lines(SECOND, FIRST),
    "Unix times": lines(*(row | {"timestamp": row["timestamp"] + 1_800_000_000_000} for row in (FIRST, SECOND))),
    "no output": lines(FIRST | {"output_length": 0}, SECOND),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_reads_the_same_however_it_was_saved(load, form):
    rows = load(FORMS[form])
    assert rows == [Row(**FIRST), Row(**SECOND)]
    assert {type(number) for row in rows for number in (row.input_length, row.output_length, *row.hash_ids)} == {int}


def test_ids_keep_every_bit(load):
    ids = [2**64 + 1, -(2**63)]
    assert load(lines(FIRST | {"hash_ids": ids}))[0].hash_ids == ids


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"timestamp": 1, "input_le', "not valid JSON"),
        pytest.param('{"a": ' * 100_000, "not valid JSON", id="deep"),
        ("[1, 2]", r"the row is \[1, 2\], not a JSON object"),
        ({"timestamp": 1, "hash_ids": []}, "has no input_length, output_length"),
        (FIRST | {"timestamp": -1}, "timestamp is -1"),
        (FIRST | {"timestamp": float("nan")}, "timestamp is nan"),
        (FIRST | {"timestamp": 1.8e18}, "timestamp is 1.8e.18; .* ms"),
        (FIRST | {"input_length": 0}, "input_length is 0"),
        (FIRST | {"input_length": 600.5}, "input_length is 600.5; it must be a whole number"),
        (FIRST | {"output_length": 10**12}, "output_length is 1000000000000; .* to 10,000,000 tokens"),
        (FIRST | {"output_length": True}, "output_length is True"),
        (FIRST | {"output_length": "\x1b[2J"}, r"output_length is '\\x1b\[2J'"),
        (FIRST | {"hash_ids": None}, "hash_ids is None; it must be a list"),
        (FIRST | {"hash_ids": [0, "1"]}, "an id in hash_ids is '1'"),
        (FIRST | {"hash_ids": [0, float("inf")]}, "an id in hash_ids is inf"),
        (FIRST | {"hash_ids": [0, 1e19]}, "may have lost digits"),
        (FIRST | {"hash_ids": [0]}, "hash_ids has 1 ids, but an input_length of 600 needs 2, .* part of them$"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(load, row, cause):
    with pytest.raises(SetupError, match=rf"trace\.jsonl, line 3: .*{cause}"):
        load(lines(FIRST, "", row, SECOND))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (" [\n]\n", "is empty"),
        (f"[\n{json.dumps(FIRST)},\n", "line 2: the array does not end"),
        (f"[\n{json.dumps(FIRST)},\n{{}}\n]", "line 3: the row has no timestamp"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-12], "damaged gzip"),
        (lines(FIRST | {"hash_ids": list(range(38))}), "line 1: .* seems to use blocks of 16 tokens"),
        (PLAIN.replace("{", '{"user": "Zoë", ').encode("cp1252"), r"trace\.jsonl is not UTF-8 text \(at byte 12\)"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(load, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(content)


def test_the_limit_on_size_holds_after_decompression(load, monkeypatch):
    monkeypatch.setattr(source, "MAX_TRACE_BYTES", 1024)
    with pytest.raises(SetupError, match="above the limit of 1 KiB"):
        load(gzip.compress(PLAIN.encode() * 20))


def test_a_missing_file_mentions_the_built_in_workloads():
    with pytest.raises(SetupError, match=r"'chats': No such file.*system-prompt, chat, rag, agent, batch"):
        load_trace("chats")
