"""A benchmark's child processes. They have nothing to flush, so each is killed when its block ends."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.runtime.children import module_command


@contextlib.contextmanager
def child(name: str, command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
    except OSError as error:
        raise SetupError(f"{name} cannot be run: {error.strerror}") from None
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def answering_child(name: str, module: str, *arguments: object) -> Iterator[Any]:
    """Runs a module of ours, and gives the first line that it prints, which is JSON."""
    with child(name, module_command(module, *arguments), stdout=subprocess.PIPE, process_group=0) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise SetupError(f"{name} ended with status {process.wait()}")
        yield json.loads(line)
