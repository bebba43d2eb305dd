import fcntl
import resource
import socket

import pytest

from kvtier.runtime.link import Link


def test_a_link_works_on_a_descriptor_above_1023():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    try:
        ours, theirs = socket.socketpair()
        with ours:
            high, low = Link(fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, 1024), int), Link(theirs.detach(), int)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert high.receive(0.0005) == []
    low.send(1, 2)
    assert high.receive() == [1, 2]
    low.close()
    with pytest.raises(EOFError):
        high.receive()
    high.close()
