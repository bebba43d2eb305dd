"""Sockets between the processes of one vLLM. Their names are no files, so only the other end's user is checked."""

import errno
import os
import socket
import struct
import time

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_TRIES = 100


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def call(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
        if not is_own_user(connection):
            raise PermissionError(errno.EACCES, "another user listens there")
    except OSError:
        connection.close()
        raise
    return connection


def call_or_listen(address: str) -> tuple[socket.socket, bool]:
    """A connection, or the listener if there was none, and whether it is the listener."""
    for _ in range(_TRIES):
        try:
            return call(address), False
        except ConnectionRefusedError:
            try:
                return socket.create_server(address, family=socket.AF_UNIX), True
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        time.sleep(0.01)  # another has taken the name, and is about to listen
    raise TimeoutError
