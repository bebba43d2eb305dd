import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from pydantic import ValidationError

from kvtier_router.frontends.http.hosts import own_hosts_only
from kvtier_router.settings import RouterSettings

LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"


async def passes(ip, host, origin=None, allowed="", path="/v1/completions"):
    async def handler(_):
        return True

    check = own_hosts_only(ip, ip, RouterSettings(allowed_hosts=allowed).allowed_hosts)
    try:
        return await check(
            make_mocked_request("POST", path, {"Host": host} | ({"Origin": origin} if origin else {})), handler
        )
    except web.HTTPForbidden:
        return False


@pytest.mark.parametrize("ip", [LOOPBACK, EVERYWHERE])
async def test_a_name_that_anyone_can_register_is_foreign(ip):
    for host in ("localhost:8080", "LOCALHOST.", "127.0.0.1:8080", "[::1]:8080", "host.docker.internal:8080"):
        assert await passes(ip, host), host
    for host in (
        "evil.example",
        "localhost.evil.example",
        "127.0.0.1.evil.example:80",
        "a.example@localhost",
        "[",
        ":",
    ):
        assert not await passes(ip, host), host
    assert await passes(ip, "evil.example", path="/readyz")


async def test_a_services_names_and_any_address_pass_only_on_a_network():
    for host in ("kvtier:8080", "10.1.2.3:8080", "[fd00::1]"):
        assert await passes(EVERYWHERE, host) and not await passes(LOOPBACK, host)
    assert await passes(EVERYWHERE, "kvtier.ns.svc:8080") and await passes(EVERYWHERE, "kvtier.ns.svc.cluster.local")


async def test_a_page_must_be_the_routers_own_or_on_this_machine():
    for origin in ("http://10.1.2.3:8080", "http://localhost:3000", "http://127.0.0.1"):
        assert await passes(EVERYWHERE, "10.1.2.3:8080", origin)
    for origin in (
        "https://evil.example",
        "null",
        "http://203.0.113.5",
        "http://wiki",
        "http://[",
        "http://a.internal",
    ):
        assert not await passes(EVERYWHERE, "10.1.2.3:8080", origin), origin


async def test_the_operator_can_allow_more_names():
    allowed = "LLM.example.com, *.example.org"
    assert await passes(LOOPBACK, "llm.example.com:443", "https://chat.example.org", allowed)
    assert not await passes(LOOPBACK, "evilexample.org", None, allowed)
    assert await passes(LOOPBACK, "any.example", "null", "*")
    with pytest.raises(ValidationError, match="without a scheme or a port"):
        RouterSettings(allowed_hosts="https://llm.example.com")


async def test_the_machines_other_names_and_desktop_apps_pass(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Box.lan")
    for host in ("localhost.localdomain", "ip6-localhost:80", "box.local", "[::ffff:127.0.0.1]:80"):
        assert await passes(LOOPBACK, host), host
    for host in ("other.local", "[::ffff:10.1.2.3]"):
        assert not await passes(LOOPBACK, host), host
    for origin in ("vscode-file://vscode-app", "app://obsidian.md"):
        assert await passes(LOOPBACK, "localhost", origin), origin
    assert not await passes(LOOPBACK, "localhost", "https://app.example")
