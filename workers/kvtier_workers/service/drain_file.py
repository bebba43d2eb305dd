"""The file by which an operator's drain outlasts a restart. It is empty, so that a full disk can take it."""

import asyncio
import concurrent.futures
import threading
from pathlib import Path

from kvtier.runtime.datadir import remove_file, write_whole

_SAVE_S = 5.0


class DrainFile:
    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "drained"
        self.is_drained = self.path.exists()
        self._writing = threading.Lock()

    async def save(self, *, is_drained: bool) -> str | None:
        """Returns why a restart may not see the change. The thread is a daemon, because the disk may hang."""
        self.is_drained = is_drained
        done: concurrent.futures.Future[str | None] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()
        threading.Thread(target=lambda: done.set_result(self._write()), daemon=True).start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(done), _SAVE_S)
        except TimeoutError:
            return f"changing {self.path} takes over {_SAVE_S:g} s"

    def _write(self) -> str | None:
        with self._writing:
            try:
                if self.is_drained:
                    write_whole(self.path, b"")
                else:
                    remove_file(self.path)
            except OSError as error:
                return f"cannot change {self.path}: {error.strerror}"
        return None
