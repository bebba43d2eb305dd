"""A router or a worker as a child of this process, which it never outlives."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable

from kvtier.config.settings import ServerSettings
from kvtier.runtime.children import STOP_SIGNAL, module_command

LIFELINE_VARIABLE = "_KVTIER_CHILD"
ERROR_PREFIX = "error: "


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _argument(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"


class ServerProcess:
    """A running server. Its log goes to `on_line`, but the line that says why it cannot run is kept as `error`."""

    def __init__(
        self,
        name: str,
        command: str,
        settings: ServerSettings,
        on_line: Callable[[str], None],
        module: str = "kvtier_tools",
    ) -> None:
        self.name = name
        self.error: str | None = None
        values = settings.model_dump(mode="json", exclude_defaults=True)
        flags = [_argument(name, value) for name, value in values.items()]
        # The flags are complete. Variables meant for `kvtier up` must not reach its parts a second time.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("KVTIER_")}
        self._process = subprocess.Popen(
            module_command(module, command, *flags),
            env=environment | {LIFELINE_VARIABLE: "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,  # Ctrl-C reaches the parent alone, which stops the parts in order
        )
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._relay, args=[on_line], daemon=True)
        self._reader.start()

    def _relay(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(ERROR_PREFIX):
                    self.error = line.removeprefix(ERROR_PREFIX).strip()
                else:
                    with contextlib.suppress(OSError):  # a closed log must not block the child
                        on_line(line.rstrip("\n"))

    def failure(self) -> str | None:
        """Why it is no longer running, if so."""
        if (status := self._process.poll()) is None:
            return None
        self._reader.join(2)
        return self.error or f"{self.name} " + (f"was killed by signal {-status}" if status < 0 else "has stopped")

    def terminate(self) -> None:
        self._process.terminate()

    def ask_to_stop(self) -> None:
        """For a router, which would take a SIGTERM for the second if an init system has signalled it too."""
        self._process.send_signal(STOP_SIGNAL)

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout_s: float) -> None:
        """Wait for its end, and force it after `timeout_s`."""
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(2)
        assert self._process.stdin
        self._process.stdin.close()
