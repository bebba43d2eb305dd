"""What an actor takes on its node: ports and a folder. They are given back however its process ends."""

import socket
import subprocess
import tempfile
from pathlib import Path

# The shell leaves the actor's family, for Ray kills an actor's children with it. The pause lets those go first.
_CLEANER = 'exec 3<&0; { read -r _ <&3; sleep 1; rm -rf -- "$1"; } &'


class NodeResources:
    """An actor's folder and ports. Keep it for as long as the process lives."""

    def __init__(self, ip: str, parent: Path | None = None) -> None:
        self.ip = ip
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="kvtier-scale-", dir=parent))
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEANER, "sh", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._cleaner.wait()
        self._sockets: list[socket.socket] = []

    def reserve_port(self) -> int:
        """Linux gives it to nobody who asks for a free port, yet a server can listen on it."""
        holder = socket.socket(socket.AF_INET6 if ":" in self.ip else socket.AF_INET)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self.ip, 0))
        self._sockets.append(holder)
        return int(holder.getsockname()[1])

    def write(self, name: str, text: str) -> Path:
        (path := self.folder / name).write_text(text)
        return path
