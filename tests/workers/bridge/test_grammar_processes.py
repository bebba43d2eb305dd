"""The real mask processes, when memory or descriptors run out."""

import errno
import socket
from pathlib import Path

import pytest
from llguidance import LLMatcher

from kvtier.core.units import MIB
from kvtier_workers.grammars.constraints import Constraints
from tests.waiting import wait_for

WORDS = "start: /[a-z]{30}/"


@pytest.fixture
def constraints(tiny_model, monkeypatch):
    monkeypatch.setattr("kvtier_workers.grammars.constraints._WEIGH_EVERY_S", 0)
    return Constraints((Path(tiny_model) / "tokenizer.json").read_text, 512)


def asked(constraints, constraint):
    constraints.ask(constraint, [], may_end=True)
    wait_for(lambda: constraints.poll() or constraint.masks or constraint.error)
    return constraint


def first_mask(constraints, tenant, grammar=WORDS):
    return asked(constraints, constraints.open(tenant, grammar, [257]))


def test_the_tenant_with_the_largest_grammars_loses_them_when_all_exceed_the_total(constraints):
    quiet = first_mask(constraints, "quiet")
    assert Path(f"/proc/{quiet.process.pid}/oom_score_adj").read_text() == "1000\n"
    constraints._server.memory_bytes = 50 * MIB
    schemas = [{"type": "integer", "multipleOf": 100003 + number} for number in range(2)]
    noisy = [first_mask(constraints, "noisy", LLMatcher.grammar_from_json_schema(schema)) for schema in schemas]
    for constraint in noisy:
        error = constraint.error or asked(constraints, constraint).error
        assert error.bad_request and "more than 50 MiB" in error.reason
    assert asked(constraints, quiet).masks and first_mask(constraints, "noisy").masks


def test_without_descriptors_only_the_request_fails_and_the_log_says_why(constraints, monkeypatch, caplog):
    def no_descriptors():
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket, "socketpair", no_descriptors)
        assert "see its log" in first_mask(constraints, "a").error.reason
    assert "Too many open files" in caplog.text
    assert first_mask(constraints, "a").masks


def test_the_log_has_the_exit_status_of_a_fork_server_that_cannot_start(monkeypatch, caplog):
    monkeypatch.setattr("kvtier_workers.grammars.links._EXIT_S", 30)
    assert "see its log" in first_mask(Constraints(str, "not a size"), "a").error.reason
    assert "exit status 1" in caplog.text
