import asyncio
import hashlib
import json

import pytest

from kvtier.core.errors import SetupError
from kvtier.core.modes import CacheMode
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenants
from tests.waiting import until

DIGEST = hashlib.sha256(b"key").hexdigest()
FILE = f"tenants:\n  - id: acme\n    api_key_sha256: [{DIGEST}]\n"


def read(tmp_path, text, secret=b"secret"):
    (tmp_path / "tenants.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Tenants(tmp_path / "tenants.yaml", secret)


def test_the_stored_tenants_file_and_secret_of_format_1_give_the_same_salts(request):
    folder = request.config.rootpath / "tests/fixtures/format-1"
    secret = read_secret(folder / "salt-secret").encode()
    salts = {key: Tenants(folder / "tenants.yaml", secret).authenticate(key).salt.hex() for key in ("key-a", "key-b")}
    salts["open"] = Tenants(None, secret).authenticate(None).salt.hex()
    assert salts == json.loads((folder / "salts.json").read_text())


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        FILE.replace(DIGEST, DIGEST.upper()),
        FILE.replace(f"[{DIGEST}]", DIGEST),
        json.dumps({"tenants": [{"id": "acme", "api_key_sha256": [DIGEST]}]}),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, text):
    assert read(tmp_path, text).authenticate("key") == read(tmp_path, FILE).authenticate("key")


@pytest.mark.parametrize("name", ["007", "no", "1e5", "東京"])
def test_an_id_stays_text(tmp_path, name):
    assert read(tmp_path, FILE.replace("acme", name)).authenticate("key").id == name


def test_special_tokens_in_chats_are_each_tenants_own_choice_even_in_a_group(tmp_path):
    assert not read(tmp_path, FILE).authenticate("key").special_tokens_in_chats
    chosen = FILE + "    group: g\n    special_tokens_in_chats: true\ngroups: [{id: g}]"
    assert read(tmp_path, chosen).authenticate("key").special_tokens_in_chats


def test_the_salt_changes_with_the_id_the_generation_and_the_secret(tmp_path):
    files = [(FILE,), (FILE.replace("acme", "other"),), (FILE + "    generation: g2\n",), (FILE, b"another")]
    assert len({read(tmp_path, *file).authenticate("key").salt for file in files}) == 4


@pytest.mark.parametrize("key", [None, "", "wrong", DIGEST])
def test_only_the_key_itself_opens_a_tenant(tmp_path, key):
    with pytest.raises(Refusal) as refusal:
        read(tmp_path, FILE).authenticate(key)
    assert refusal.value.code.name == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "at tenants: missing"),
        ("tenants: []", "lists no tenant"),
        ("- id: acme", "top level"),
        (FILE.replace("  - id", "\t- id"), "line 2.*not tabs"),
        (FILE.replace("    ", "\u00a0" * 4), "no-break spaces"),
        (FILE.replace("api_key_sha256", "api_key"), r"tenants\[0\].api_key: unknown key"),
        (FILE.replace(DIGEST, "sk-secret"), r"api_key_sha256\[0\]: this is not 64 hex digits"),
        (FILE.replace(DIGEST, hashlib.sha256().hexdigest()), "an empty key"),
        (FILE.replace("acme", "a b"), "'a b' must be letters"),
        (FILE + FILE, "line 4: 'tenants' appears twice"),
        (FILE + FILE.removeprefix("tenants:\n"), "the id 'acme' twice"),
        (FILE + FILE.removeprefix("tenants:\n").replace("acme", "b"), "one key to 'acme' and 'b'"),
        (FILE + "    group: g\n", "group 'g', which `groups` does not list"),
        (FILE + "    group: g\n    memory_only: yes\ngroups: [{id: g}]", "set memory_only on that group"),
        (FILE + "    max_age_s: 1h\n", "max_age_s: '1h' should be a valid number"),
        (FILE + "    max_concurrent: 0\n", "max_concurrent: '0' should be greater"),
        (FILE + "cache_mode: no\n", "'no' is not on, read_only or off"),
        (FILE + "cache_percent: 101\n", "less than or equal to 100"),
        (b"tenants: \xe9", "not UTF-8"),
        ("[" * 5000, "nested too deeply"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause) as error:
        read(tmp_path, text)
    assert "sk-secret" not in str(error.value)


def test_a_group_shares_a_salt_that_no_tenant_of_that_name_gets(tmp_path):
    entries = [{"id": "a", "group": "g"}, {"id": "b", "group": "g"}, {"id": "g"}]
    entries = [entry | {"api_key_sha256": hashlib.sha256(entry["id"].encode()).hexdigest()} for entry in entries]
    tenants = read(tmp_path, json.dumps({"tenants": entries, "groups": [{"id": "g", "max_age_s": 5}]}))
    a, b, namesake = map(tenants.authenticate, "abg")
    assert a.salt == b.salt != namesake.salt
    assert (b.id, b.owner, b.policy.max_age_s) == ("b", "group/g", 5)


def test_the_strictest_switch_applies(tmp_path):
    (tmp_path / "file").write_text(FILE + "    cache_percent: 20%\ncache_mode: read-only\ncache_percent: 50\n")
    for router, expected in [
        (CacheSwitch(), (CacheMode.READ_ONLY, 20)),
        (CacheSwitch(CacheMode.OFF, 5), (CacheMode.OFF, 5)),
    ]:
        assert Tenants(tmp_path / "file", b"secret", router).authenticate("key").switch == CacheSwitch(*expected)


async def test_a_changed_file_is_reloaded_and_a_broken_one_keeps_the_last_good(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kvtier_router.tenancy.tenants.RELOAD_EVERY_S", 0.01)
    tenants, path = read(tmp_path, FILE), tmp_path / "tenants.yaml"
    following = asyncio.create_task(tenants.follow())
    path.write_text("tenants: [")
    await until(lambda: "keeping the last good tenants" in caplog.text)
    path.unlink()
    await until(lambda: "cannot read" in caplog.text)
    assert (tenants.authenticate("key").generation, len(caplog.records)) == ("", 2)
    path.write_text(FILE + "    generation: g2\n")
    await until(lambda: tenants.authenticate("key").generation == "g2")
    following.cancel()
