"""Hosts and ports."""

import errno
import ipaddress
import socket

from kvtier.core.errors import SetupError, quoted

DEFAULT_ROUTER = "127.0.0.1:50051"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    plain = host and host.isprintable() and not set(host) & {"/", " "}
    if not (plain and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{quoted(address)} is not HOST:PORT")
    return host.strip("[]"), int(port)


def bind_address(host: str) -> str:
    """The one IP address that `--bind` stands for."""
    try:
        return str(socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        raise SetupError(f"--bind {quoted(host)} is not an address of this machine") from None


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def free_port(ip: str, port: int = 0, flag: str = "port") -> int:
    """Check that a port can be bound before slow start-up work begins. For port 0, find one."""
    try:
        with socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise cannot_listen(ip, port, flag, error) from None


def cannot_listen(ip: str, port: int, flag: str, error: OSError | None = None) -> SetupError:
    if error is None or error.errno == errno.EADDRINUSE:
        return SetupError(f"port {port} on {ip} is already in use; stop what holds it or choose another {flag}")
    return SetupError(f"cannot listen on {join_address(ip, port)}: {error.strerror}; check --bind and {flag}")
