"""A long tenants file is parsed again only where it has changed, and means the same as if it were parsed whole."""

import gzip
import json
import random
from functools import partial

import pytest
import yaml

from kvtier.config import yamlfile
from kvtier.core.errors import SetupError
from kvtier.core.modes import CacheMode
from kvtier_router.admin.tenants import edits
from kvtier_router.admin.tenants.rewriting import edit_tenants_file
from kvtier_router.tenancy import yaml_document
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.tenancy.yaml_document import YamlDocument

SPELLINGS = {
    "block": partial(yaml.safe_dump, sort_keys=False),
    "CRLF and comments": lambda data: yaml.safe_dump(data, indent=4).replace("\n", "  # 東京😀\r\n"),
    "flow items": partial(yaml.safe_dump, default_flow_style=None, width=1000),
    "JSON": json.dumps,
    "indented JSON": partial(json.dumps, indent=1),
}
DAMAGE = ["", " ", "  ", "\n", "- ", "\n- x\n", "#", '"', "'", "[", "]", "{", ",", ": ", "|\n", "&a ", "*a", "\nk:\n"]


def data_of(count):
    tenants = [{"id": f"t{n}", "api_key_sha256": [f"{n:064x}"]} for n in range(count)]
    for tenant in tenants[1::2]:
        tenant["group"] = f"g{tenant['id']}"
    return {
        "groups": [{"id": tenant["group"]} for tenant in tenants[1::2]],
        "tenants": tenants,
        "retired": [{"owner": f"gone{n}"} for n in range(min(count, 1000))],
    }


def changes(number):
    """For the tenant of that even number, and the next, which is in a group."""
    own, member = f"t{number}", f"t{number + 1}"
    return [
        partial(edits.rotate, name=own, digest="a" * 64, keep_old=False),
        partial(edits.add, name="new", digest="b" * 64, group=""),
        partial(edits.renew, name=member),
        partial(edits.switch, name=member, mode=CacheMode.OFF, percent=None),
        partial(edits.remove, name=own),
        partial(edits.switch, name="", mode=None, percent=5.0),
    ]


def outcome(parse):
    try:
        document = parse()
    except yaml.YAMLError as error:
        return str(error)
    return document.data, document.lists


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_change_to_the_text_parses_as_it_would_without_the_earlier_version(monkeypatch, spelling):
    monkeypatch.setattr(yaml_document, "_RUN_ITEMS", 2)
    lists = {key: [{"id": f"{key}{n}", "k": ["v"]} for n in range(9)] for key in "ab"}
    earlier, rng = YamlDocument.parse(SPELLINGS[spelling](lists)), random.Random(0)
    edges = [start for layout in earlier.lists.values() for start in layout.starts]
    for _ in range(150):
        text = earlier.text
        for _ in range(rng.choice([1, 1, 2])):
            at = max(0, rng.choice(edges) + rng.choice([-9, -3, -2, -1, 0, 0, 1, 5]))
            new = rng.choice([*DAMAGE, text[slice(*sorted(rng.sample(edges, 2)))]])
            text = text[:at] + new + text[rng.choice([at, at, at + 1, rng.choice(edges)]) :]
        assert outcome(partial(YamlDocument.parse, text, earlier)) == outcome(partial(YamlDocument.parse, text))


def test_an_alias_follows_its_changed_anchor():
    text = "mode: &mode on\nlist:\n" + "".join(f"- [{n}, {'*mode' if n == 40 else 'x'}]\n" for n in range(100))
    assert YamlDocument.parse(text.replace("on", "off"), YamlDocument.parse(text)).data["list"][40] == ["40", "off"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_folding_changes_no_character_of_an_edit(tmp_path, monkeypatch, spelling):
    monkeypatch.setattr(edits, "_new_generation", lambda: "g2")
    path, original = tmp_path / "tenants", SPELLINGS[spelling](data_of(14)).encode()

    def edited(number, run_items):
        monkeypatch.setattr(yaml_document, "_RUN_ITEMS", run_items)
        path.write_bytes(original)
        for change in changes(number):
            edit_tenants_file(path, change, may_write=True)
        return path.read_bytes()

    for number in (0, 4, 6, 12):
        assert edited(number, 3) == edited(number, 100)


@pytest.mark.parametrize("spelling", ["block", "JSON"])
async def test_an_edit_and_its_reload_parse_a_small_part_of_the_file_and_lose_nothing(tmp_path, monkeypatch, spelling):
    (path := tmp_path / "tenants").write_text(SPELLINGS[spelling](data_of(1000)))
    tenants, parsed, with_parser = Tenants(path, b"secret"), [], yamlfile.with_parser
    for module in ("kvtier.config.yamlfile", "kvtier_router.admin.tenants.yaml_text"):
        monkeypatch.setattr(f"{module}.with_parser", lambda text, read: parsed.append(text) or with_parser(text, read))
    for change in changes(500):
        parsed.clear()
        await tenants.reload(edit_tenants_file(path, change, may_write=True, earlier=tenants.parsed).change.version)
        assert max(map(len, parsed)) < path.stat().st_size / 8
        fresh = Tenants(path, b"secret")
        assert (tenants.version, tenants.file.model_dump()) == (fresh.version, fresh.file.model_dump())
        for entry in fresh.file.tenants:
            assert tenants.holder(entry.api_key_sha256[0]) == fresh.find(entry.id)
    assert tenants.holder(f"{500:064x}") is None


def test_a_file_stored_with_gzip_has_the_same_version_and_stays_so(tmp_path):
    (path := tmp_path / "tenants").write_text(text := json.dumps(data_of(4)))
    version = Tenants(path, b"secret").version
    path.write_bytes(gzip.compress(text.encode()))
    assert Tenants(path, b"secret").version == version
    change = edit_tenants_file(path, changes(0)[1], may_write=True).change
    assert b'"new"' in gzip.decompress(path.read_bytes()) and Tenants(path, b"secret").version == change.version


def test_a_gzip_file_that_is_cut_short_or_huge_is_refused(tmp_path):
    for stored, cause in ((gzip.compress(b"tenants: []")[:-4], "damaged"), (gzip.compress(bytes(1 << 20)) * 65, "64")):
        (tmp_path / "tenants").write_bytes(stored)
        with pytest.raises(SetupError, match=f"tenants (is a|inflates to over) {cause}"):
            Tenants(tmp_path / "tenants", b"secret")
