"""What a change did, for people or as JSON, and the exit status that goes with it."""

import base64
import gzip
import json
import re
import sys
from typing import Annotated

from typer import BadParameter, Option

from kvtier.core.errors import one_line
from kvtier.core.units import MIB
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.output import by_tier, jsonable, paragraph, print_json, table, utc

SECRET_NAME = "kvtier-tenants"
_MAX_APPLY_BYTES = 190_000  # `kubectl apply` copies the Secret, in base64, into an annotation of 256 KiB at most
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def _checked_name(name: str) -> str:
    """Checked before the call, or a new key would be printed with a Secret that Kubernetes refuses."""
    if len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise BadParameter("a Secret's name has up to 253 lowercase letters and digits, with - or . between")
    return name


SecretName = Annotated[
    str,
    Option(
        envvar="KVTIER_SECRET_NAME",
        callback=_checked_name,
        help="Of the Secret that is printed if the router cannot write its tenants file.",
    ),
]


def show_receipt(
    client: AdminClient, receipt: pb.Receipt, secret_name: str = SECRET_NAME, api_key: str | None = None
) -> None:
    """A Secret has stdout to itself, so that it can be piped to `kubectl apply -f -`."""
    pending = receipt.HasField("tenants") and not receipt.tenants.written
    secret = _secret(secret_name, receipt.tenants) if pending else None
    if client.as_json:
        print_json(jsonable(receipt) | {"secret": secret} | ({"api_key": api_key} if api_key else {}))
    else:
        print(_text(receipt, api_key), file=sys.stderr if secret else sys.stdout, flush=True)
        if secret:
            print(json.dumps(secret, indent=2))
    missing = [f"the worker {item.name} ({item.problem})" for item in receipt.workers if item.problem]
    missing += [f"the router {item.name} ({item.problem})" for item in receipt.routers if item.problem]
    if missing or not (receipt.confirmed or pending):
        raise AdminError(Exit.UNCONFIRMED, f"not confirmed by {', '.join(missing)}" if missing else receipt.summary)


def _text(receipt: pb.Receipt, api_key: str | None) -> str:
    lines = [f"receipt {one_line(receipt.id)}, at {utc(receipt.at_s)}", paragraph(receipt.summary)]
    rows = [
        [f"{kind} {item.name}", f"NO: {item.problem}" if item.problem else "yes", by_tier(item.blocks)]
        for kind, items in (("worker", receipt.workers), ("router", receipt.routers))
        for item in items
    ]
    if rows:
        lines += ["", table(["", "confirmed", "blocks"], rows, left=3)]
    if receipt.HasField("tenants"):
        written = f"The tenants file is now at version {one_line(receipt.tenants.version)}."
        lines += ["", written if receipt.tenants.written else paragraph(_how_to_install(receipt.tenants))]
    if api_key:
        lines += ["", f"API key, shown only now: {api_key}"]
    return "\n".join(lines)


def _how_to_install(change: pb.TenantsChange) -> str:
    text = (
        f"Apply the Secret below, which replaces version {change.base_version} of the tenants file. It is in force "
        f"once `kvtier admin status` shows the version {change.version}."
    )
    if (size_bytes := len(_stored(change.content))) > MIB:
        return f"{text} Kubernetes will refuse it: it has {size_bytes:,} bytes with gzip, and a Secret holds 1 MiB."
    if size_bytes > _MAX_APPLY_BYTES:
        return f"{text} At this size it needs `kubectl apply --server-side --force-conflicts`."
    return text


def _stored(text: str) -> bytes:
    content = text.encode()
    return gzip.compress(content, compresslevel=6, mtime=0) if len(content) > _MAX_APPLY_BYTES else content


def _secret(name: str, change: pb.TenantsChange) -> dict[str, object]:
    """In base64, because the file's version is a hash of its exact bytes.

    The Helm chart's admission policy reads the annotations.
    """
    annotations = {"kvtier/version": change.version, "kvtier/base-checksum": change.base_checksum}
    metadata = {"name": name, "annotations": annotations}
    data = {change.file_name: base64.b64encode(_stored(change.content)).decode()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque", "data": data}
