import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvtier_tools.scale.node import NodeResources
from tests.waiting import wait_for

HOLDER = """
import sys, pathlib
from kvtier_tools.scale.node import NodeResources
node = NodeResources("127.0.0.1", pathlib.Path(sys.argv[1]))
print(node.write("secret", "text"), flush=True)
input()
"""


def test_a_killed_actors_folder_is_removed(tmp_path):
    parent = tmp_path / "a $folder; *"
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert Path(holder.stdout.readline().decode().rstrip("\n")).read_text() == "text"
        holder.kill()
    wait_for(lambda: not list(parent.iterdir()))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not let two sockets share a port so")
def test_a_reserved_port_refuses_calls_until_a_server_listens_on_it(tmp_path):
    node = NodeResources("127.0.0.1", tmp_path)
    address = ("127.0.0.1", node.reserve_port())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address), socket.create_connection(address) as call:
        assert call.getpeername() == address
