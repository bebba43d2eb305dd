import os
import signal
from pathlib import Path

import pytest

from kvtier.core.units import MIB
from kvtier.runtime.killable import Abandoned, ChildFailed, KillableProcess, OverLimit
from tests.kvtier.runtime.killable_work import allocate, fail, greet, remember, spin


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    process = KillableProcess(64 * MIB, remember, "hello")
    yield process
    process.close()


def child_of(process):
    text, pid = process.call(greet, ("a", "b"), cpu_s=5)
    assert text == "hello a and b"
    return pid


def test_one_child_serves_many_calls_and_outlives_bad_input(process):
    pid = child_of(process)
    with pytest.raises(ValueError, match="nobody to greet"):
        process.call(greet, (), cpu_s=5)
    assert process.call(allocate, 32 * MIB, cpu_s=5) == 32 * MIB
    assert child_of(process) == pid != os.getpid()


@pytest.mark.parametrize(
    ("call", "options", "error", "message"),
    [
        ((spin,), {"cpu_s": 0.05}, OverLimit, r"^takes more than 0\.05 s$"),
        ((allocate, 128 * MIB), {"cpu_s": 5}, OverLimit, "^needs more than 64 MiB of memory$"),
        ((spin,), {"cpu_s": 600, "abandoned": lambda: True}, Abandoned, None),
        ((fail,), {"cpu_s": 5}, ChildFailed, r"^it raised KeyError in \S+\.fail$"),
    ],
)
def test_a_call_that_goes_wrong_ends_its_child_and_the_next_gets_a_new_one(process, call, options, error, message):
    pid = child_of(process)
    with pytest.raises(error, match=message):
        process.call(*call, **options)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert child_of(process) != pid


def test_a_child_that_was_killed_while_idle_is_replaced(process):
    pid = child_of(process)
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert child_of(process) != pid
