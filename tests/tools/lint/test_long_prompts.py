"""A long prompt is read a few times, however many places it differs in, and its faults are still found."""

import datetime
import random

import pytest

from kvtier_tools.lint import search, trial
from kvtier_tools.lint.diagnosis import divergence
from tests.tools.lint.logs import Writer, body
from tests.tools.lint.test_findings import START, kinds


def stamp(seconds):
    return f"{START + datetime.timedelta(seconds=7 * seconds):%Y-%m-%dT%H:%M:%S}"


def test_thousands_of_timestamps_do_not_have_a_prompt_read_again_for_each(monkeypatch):
    lines, read_chars, replays = 8000, [], []
    phrases, fixed = divergence.phrases, trial.fixed
    monkeypatch.setattr(
        divergence, "phrases", lambda text, *span: read_chars.append(len(text[slice(*span)])) or phrases(text, *span)
    )
    monkeypatch.setattr(trial, "fixed", lambda *arguments: replays.append(1) or fixed(*arguments))
    logs = ["".join(f"[{stamp(n * lines + at)}] INFO request served\n" for at in range(lines)) for n in range(3)]
    assert kinds([{"prompt": log} for log in logs]) == []
    assert sum(read_chars) < 3 * sum(map(len, logs)) and len(replays) <= len(logs)


@pytest.mark.parametrize("fault", ["timestamp", "dynamic_text", "chunk_order"])
def test_a_fault_before_a_long_text_is_found(fault):
    write = Writer("en", 0)
    chunks = [write.lines(300) for _ in range(4)]
    tops = {"timestamp": lambda n: f"Time: {stamp(n)}\n", "dynamic_text": lambda _: write.lines(2) + "\n"}
    systems = [
        tops[fault](n) + "\n".join(chunks) if fault in tops else "\n".join(random.Random(n).sample(chunks, 4))
        for n in range(6)
    ]
    assert len(systems[0]) > search._LONG_CHARS
    assert kinds([body("openai", system, [write.sentence()]) for system in systems]) == [fault]
