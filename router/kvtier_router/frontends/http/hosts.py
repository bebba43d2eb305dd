"""Keeps web pages away from a router that needs no key. A page can send a POST anywhere, and can point its own name
at the router to read the answer. It cannot choose the `Origin` of the first, or the `Host` of the second."""

import functools
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from kvtier.core.errors import quoted
from kvtier.runtime.addresses import is_loopback

_PROBES = frozenset({"/healthz", "/readyz", "/health"})  # load balancers send these under any name
_LOCAL = ("localhost", "*.localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback")
_DESKTOP = ("app://", "vscode-file://")  # no web page has such an origin
_CLUSTER = ("*.svc", "*.cluster.local", "*.internal")  # nobody can register such a name


def own_hosts_only(bind: str, ip: str, allowed: Sequence[str]) -> Middleware:
    """`bind` is as the operator wrote it, and `ip` what it stands for."""
    on_network = not is_loopback(ip)
    origins = (*_LOCAL, *allowed)
    machine = socket.gethostname().lower()
    hosts = (*origins, bind.lower(), machine, f"{machine.partition('.')[0]}.local", *_CLUSTER)

    @functools.lru_cache(64)
    def is_own(host: str) -> bool:
        name = _name(f"//{host}")
        if address := _address(name):
            return on_network or address.is_loopback or address.is_unspecified or _matches(name, hosts)
        return _matches(name, hosts) or (on_network and bool(name) and "." not in name)

    def is_trusted(origin: str, host: str) -> bool:
        name = _name(origin)
        address = _address(name)
        is_same = origin.lower().partition("://")[2] == host.lower() != ""
        return (
            is_same or origin.startswith(_DESKTOP) or _matches(name, origins) or bool(address and address.is_loopback)
        )

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if request.path not in _PROBES:
            if host and not is_own(host):
                raise _foreign("Host", host)
            if origin is not None and not is_trusted(origin, host):
                raise _foreign("Origin", origin)
        return await handler(request)

    return check


def _name(url: str) -> str:
    try:
        parts = urlsplit(url)
        return "" if "@" in parts.netloc else (parts.hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name) if ":" in name or name[-1:].isdigit() else None
    except ValueError:
        return None
    return (isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped) or address


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern for pattern in patterns)


def _foreign(header: str, value: str) -> web.HTTPException:
    value = quoted(value.encode(errors="backslashreplace").decode())
    return web.HTTPForbidden(
        text=f"the {header} {value} is foreign to this router, which needs no key; add its name to --allowed-hosts"
    )
