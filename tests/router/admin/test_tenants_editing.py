import codecs
import errno
import hashlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal
from kvtier_router.admin.tenants import edits
from kvtier_router.admin.tenants.rewriting import edit_tenants_file
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.tenancy.tenants_file import version_of

A, B, C, NEW = (hashlib.sha256(name.encode()).hexdigest() for name in ("a", "b", "c", "new"))
FILE = f"""\
# Ask the platform team first.
---
tenants:   # in order of arrival
    -   id: 007  # the agency
        api_key_sha256: [{A}]
        max_age_s: 1e5

    # Search has its own budget.
    -   id: no
        api_key_sha256:
          - "{B}"  # from March
    # 東京
    - {{id: 東京, api_key_sha256: {C}, group: g}}

# Shared caches
groups:
- id: g
# The end"""
EDITS = {
    "add": partial(edits.add, name="yes:", digest=NEW, group=""),
    "add to a group": partial(edits.add, name="1e3", digest=NEW, group="g"),
    "rotate": partial(edits.rotate, name="no", digest=NEW, keep_old=False),
    "rotate a lone key": partial(edits.rotate, name="東京", digest=NEW, keep_old=True),
    "remove the first": partial(edits.remove, name="007"),
    "remove the last": partial(edits.remove, name="東京"),
    "renew": partial(edits.renew, name="007"),
    "renew a group": partial(edits.renew, name="東京"),
    "switch": partial(edits.switch, name="no", mode=CacheMode.OFF, percent=12.5),
    "switch the fleet": partial(edits.switch, name="", mode=CacheMode.READ_ONLY, percent=None),
}
DATA = yaml.load(FILE, yaml.BaseLoader)
SPELLINGS = {
    "BOM and CRLF": codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
    "UTF-16": codecs.BOM_UTF16_BE + FILE.encode("utf-16-be"),
    "UTF-16 from Windows": FILE.encode("utf-16"),
    "UTF-16 without a BOM": FILE.encode("utf-16-le"),
    "UTF-32": FILE.encode("utf-32"),
    "end marker": (FILE + "\n...\n").encode(),
    "block": yaml.safe_dump(DATA).encode(),
    "flow": yaml.safe_dump(DATA, default_flow_style=True).encode(),
    "flow leaves": yaml.safe_dump(DATA, default_flow_style=None, indent=4).encode(),
    "JSON": json.dumps(DATA, separators=(",", ":")).encode(),
    "indented JSON": json.dumps(DATA, indent=2).encode(),
}


@pytest.fixture(autouse=True)
def _same_generation(monkeypatch):
    monkeypatch.setattr(edits, "_new_generation", lambda: "g2")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tenants.yaml").write_text(FILE)
    return tmp_path / "tenants.yaml"


def edit(path, change):
    return edit_tenants_file(path, change, may_write=True)


def test_edits_leave_every_other_character_where_it_is(path):
    for name in ("rotate", "renew", "renew a group", "switch", "switch the fleet", "remove the last"):
        edit(path, EDITS[name])
    edited = edit(path, partial(edits.add, name="new", digest=C, group=""))
    assert path.read_text() == (
        f"""\
# Ask the platform team first.
---
tenants:   # in order of arrival
    -   id: 007  # the agency
        api_key_sha256: [{A}]
        max_age_s: 1e5
        generation: g2

    # Search has its own budget.
    -   id: no
        api_key_sha256:
          - {NEW}
        cache_mode: 'off'
        cache_percent: 12.5
    -   id: new
        api_key_sha256: [{C}]
        generation: g2
    # 東京

# Shared caches
groups:
- id: g
  generation: g2
retired:
  - {{owner: '007'}}
  - {{owner: group/g}}
cache_mode: read_only
# The end"""
    )
    assert (edited.change.written, edited.change.version) == (True, Tenants(path, b"secret").version)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_edit_means_the_same_in_every_spelling_and_keeps_it(path, spelling):
    for change in EDITS.values():
        path.write_text(FILE)
        expected = edit(path, change).after
        path.write_bytes(old := SPELLINGS[spelling])
        assert edit(path, change).after.model_dump() == expected.model_dump()
        new = path.read_bytes()
        assert new[:4] == old[:4]
        if b"\r\n" in old:
            assert new.count(b"\n") == new.count(b"\r\n")
        if "JSON" in spelling:
            assert json.loads(new)["tenants"]


@settings(max_examples=25)
@given(st.sampled_from(list(SPELLINGS)), st.lists(st.sampled_from(list(EDITS)), unique=True, min_size=2, max_size=4))
def test_a_series_of_edits_is_refused_only_for_what_it_means(tmp_path_factory, spelling, names):
    path = tmp_path_factory.getbasetemp() / "series.yaml"
    path.write_bytes(SPELLINGS[spelling])
    for name in names:
        before, code = path.read_bytes(), None
        try:
            edit(path, EDITS[name])
        except Refusal as refusal:
            code = refusal.code.name
        assert code in (None, "NOT_FOUND", "INVALID_ARGUMENT")  # a removed tenant; one key for two
        assert (path.read_bytes() == before) == bool(code)


@pytest.mark.parametrize("name", ["rotate", "renew", "switch", "add", "remove the first"])
def test_comments_within_brackets_and_around_the_document_stay(path, name):
    comments = ["# above", "# laptop", "# from March", "# next is search", "# below"]
    path.write_text(f"""\
# above
---
tenants:
  - {{id: 007, api_key_sha256: {A}}}
  # next is search
  - id: no
    api_key_sha256: [
      # laptop
      {B},  # from March
      {C},
    ]
...
# below
""")
    edit(path, EDITS[name])
    assert [comment for comment in comments if comment not in path.read_text()] == []


def test_a_value_with_an_alias_can_be_changed_but_not_one_with_an_anchor(path):
    entry = "- id: {}\n  api_key_sha256: {}\n  cache_mode: {}\n"
    path.write_text("tenants:\n" + entry.format("a", A, "&mode off") + entry.format("b", B, "*mode"))
    with pytest.raises(Refusal, match="make it by hand"):
        edit(path, partial(edits.switch, name="a", mode=CacheMode.ON, percent=None))
    after = edit(path, partial(edits.switch, name="b", mode=CacheMode.ON, percent=5.0)).after
    assert [(str(entry.cache_mode), entry.cache_percent) for entry in after.tenants] == [("off", 100), ("on", 5)]


def test_only_the_latest_retired_generations_are_kept(path, monkeypatch):
    monkeypatch.setattr(edits, "MAX_RETIRED", 2)
    monkeypatch.setattr(edits, "_new_generation", iter("wxyz").__next__)
    for _ in range(4):
        after = edit(path, EDITS["renew"]).after
    assert ([item.generation for item in after.retired], after.tenants[0].generation) == (["x", "y"], "z")


def test_a_link_and_a_mode_are_kept(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path.name)
    edit(link, EDITS["rotate"])
    assert link.is_symlink() and NEW in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_edits_at_once_lose_nothing(path):
    adds = [partial(edits.add, name=f"t{n}", digest=f"{n:064x}", group="") for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(partial(edit, path), adds))
    assert len(Tenants(path, b"secret").file.tenants) == 3 + 8


def failing(number):
    def fail(*_, **__):
        raise OSError(number, "as planted")

    return fail


@pytest.mark.parametrize("obstacle", ["setting", "mode", "projection", "file system", "mount"])
def test_a_file_that_is_not_for_writing_is_left_alone_and_its_new_text_returned(path, monkeypatch, obstacle):
    if obstacle == "mode":
        path.chmod(0o444)
    elif obstacle == "projection":
        (folder := path.with_name("..2026_01_01")).mkdir()
        path.rename(folder / path.name)
        path.with_name("..data").symlink_to(folder.name)
        path.symlink_to(f"..data/{path.name}")
    elif obstacle == "file system":
        monkeypatch.setattr("tempfile.mkstemp", failing(errno.EROFS))
    elif obstacle == "mount":
        monkeypatch.setattr("pathlib.Path.replace", failing(errno.EBUSY))
    change = edit_tenants_file(path, EDITS["rotate"], may_write=obstacle != "setting").change
    assert (change.written, change.file_name, path.read_text()) == (False, "tenants.yaml", FILE)
    assert change.content == FILE.replace(f'"{B}"  # from March', NEW)
    assert change.version == version_of(change.content.encode())


def test_a_full_disk_leaves_the_file_whole_and_no_draft(path, monkeypatch):
    monkeypatch.setattr("os.fsync", failing(errno.ENOSPC))
    with pytest.raises(Refusal, match="cannot write the tenants file"):
        edit(path, EDITS["add"])
    assert path.read_text() == FILE
    assert {file.name for file in path.parent.iterdir()} == {"tenants.yaml", ".tenants.yaml.lock"}


def test_a_save_during_an_edit_is_not_overwritten(path):
    def slow(file, text):
        EDITS["add"](file, text)
        path.write_text(FILE + " of it")

    with pytest.raises(Refusal, match="someone saved"):
        edit(path, slow)
    assert path.read_text() == FILE + " of it"


@pytest.mark.parametrize(
    ("text", "change", "code", "cause"),
    [
        ("tenants: [", EDITS["add"], "FAILED_PRECONDITION", "mend the file first: .* line 1"),
        (FILE, partial(edits.add, name="no", digest=NEW, group=""), "ALREADY_EXISTS", "'no' exists"),
        (FILE, partial(edits.add, name="x", digest=A, group=""), "INVALID_ARGUMENT", "one key to '007' and 'x'"),
        (FILE, partial(edits.add, name="x", digest=NEW, group="h"), "NOT_FOUND", "group 'h' is unknown"),
        (FILE, partial(edits.renew, name="7"), "NOT_FOUND", "'7' is unknown; this router has '007'"),
        (f"tenants: [{{id: '007', api_key_sha256: {A}}}]", EDITS["remove the first"], "FAILED_PRECONDITION", "last"),
    ],
)
def test_a_refused_edit_names_its_cause_and_changes_nothing(path, text, change, code, cause):
    path.write_text(text)
    with pytest.raises(Refusal, match=cause) as refusal:
        edit(path, change)
    assert (refusal.value.code.name, path.read_text()) == (code, text)
