"""The API server itself refuses a tenants Secret that would undo a change, whatever the routers remember."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import os
from functools import partial

import pytest

from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.tenants import edits
from kvtier_router.admin.tenants.rewriting import edit_tenants_file
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.receipts import show_receipt
from tests.waiting import wait_for

STALE = "started from an older tenants file"
SERVER_SIDE = ("--server-side", "--force-conflicts")


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def add(name):
    return partial(edits.add, name=name, digest=digest(name), group="")


class TenantsSecret:
    def __init__(self, namespace, folder):
        self.namespace, self.mounted = namespace, folder / "tenants.yaml"

    def stored(self):
        return base64.b64decode(self.namespace.get("secret", "kvtier-tenants")["data"]["tenants.yaml"])

    def mount(self):
        self.mounted.write_bytes(self.stored())

    def manifest(self, edit):
        """What `kvtier admin` prints, through a router that has just started with the mounted file."""
        change = edit_tenants_file(self.mounted, edit, may_write=False).change
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            show_receipt(AdminClient(), pb.Receipt(tenants=change))
        return printed.getvalue()

    def apply(self, manifest, *flags):
        """Returns why it was refused, if it was."""
        done = self.namespace.kubectl("apply", *flags, "-f", "-", input=manifest, check=False)
        return done.stderr if done.returncode else ""

    def edit_by_hand(self, content):
        (patch := self.mounted.with_name("patch")).write_text(
            json.dumps({"data": {"tenants.yaml": base64.b64encode(content).decode()}})
        )
        self.namespace.kubectl("patch", "secret", "kvtier-tenants", "--patch-file", patch)


@pytest.fixture
def secret(namespace, tmp_path):
    namespace.deploy(model="acme/m")
    secret = TenantsSecret(namespace, tmp_path)
    secret.mounted.write_text(f"tenants: [{{id: other, api_key_sha256: {digest('other')}}}]")
    stale = secret.manifest(add("probe"))
    wait_for(lambda: STALE in secret.apply(stale, "--dry-run=server"))  # the API server loads a policy within a second
    secret.mount()
    return secret


def test_a_secret_from_an_older_file_is_refused_and_one_from_the_present_file_is_taken(secret):
    rotation = secret.manifest(partial(edits.rotate, name="default", digest=digest("new"), keep_old=False))
    early = secret.manifest(add("b"))
    assert secret.apply(rotation) == secret.apply(rotation) == ""
    assert STALE in secret.apply(early) and STALE in secret.apply(early, *SERVER_SIDE)
    secret.mount()
    assert secret.apply(secret.manifest(add("b"))) == ""
    assert STALE in secret.apply(rotation)

    secret.mount()
    early = secret.manifest(add("c"))
    secret.edit_by_hand(secret.stored().replace(b"id: b", b"id: d"))
    assert STALE in secret.apply(early)
    secret.mount()
    assert secret.apply(secret.manifest(add("c"))) == ""
    stored = secret.namespace.secret("kvtier-tenants")
    assert all(digest(key) in stored["tenants.yaml"] for key in ("new", "b", "c")) and stored["api-key"]

    secret.namespace.deploy(model="acme/m", auth={"skipAdmissionPolicy": True})
    wait_for(lambda: not secret.apply(rotation))


def test_ten_thousand_tenants_fit_in_a_secret_and_a_full_one_can_be_checked(secret):
    def entries(count):
        entry = "- id: tenant-{}\n  api_key_sha256: [{}]\n  generation: g{}\n"
        return "".join(["tenants:\n", *(entry.format(n, digest(f"{n}"), os.urandom(8).hex()) for n in range(count))])

    secret.edit_by_hand(entries(3000).encode().ljust((1 << 20) - 100, b"#"))
    secret.mount()
    assert secret.apply(secret.manifest(add("a"))) == ""
    secret.edit_by_hand(gzip.compress(entries(10_000).encode()))
    secret.mount()
    first, second = secret.manifest(add("a")), secret.manifest(add("b"))
    assert secret.apply(first, *SERVER_SIDE) == "" and STALE in secret.apply(second, *SERVER_SIDE)
    assert gzip.decompress(secret.stored()).count(b"- id:") == 10_001
