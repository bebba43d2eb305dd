"""The real loop for a card, on a fake clock: when it launches a step, and what that costs a request."""

import itertools
import math

import pytest

from kvtier.core.blocks import Owner
from kvtier.core.costs import Meters
from kvtier.core.keys import pack_tokens
from kvtier.core.sampling import Sampling
from kvtier_workers import messages as m
from kvtier_workers.engine import loops, pacing
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.scheduler import SchedulerLimits
from tests.workers.rig import root_of

STEP_S, TOKEN_S = 0.02, 0.00003
LAUNCH_S = 0.001
POLL_S = 1.01 * loops.STEP_POLL_S


class Card:
    """It is the loop's clock, link and device. A pass begins once it is launched and the one before it has ended."""

    def __init__(self, monkeypatch, launch_s=LAUNCH_S, running=8):
        monkeypatch.setattr(loops, "time", self)
        self.now, self.launch_s, self.hangs_at = 0.0, launch_s, math.inf
        self.inbox, self.sent, self.passes, self.launched_ahead = [], [], [(0.0, 0.0)], 0
        meters = Meters(0.0)
        meters.add_step(2048 * TOKEN_S, [(0, 2048)])
        self._engine = Engine(SchedulerLimits(16, running, 8192), 2000, 30_000, frozenset(), None, meters)

    def submit(self, at, max_tokens, prompt_tokens=1):
        name = str(len(self.inbox))
        cache = m.CacheParams(root_of("t", name), Owner("t", ""), at)
        self.inbox.append((at, m.Submit(name, pack_tokens([1] * prompt_tokens), Sampling(max_tokens), cache)))
        return name

    def run(self):
        self.inbox = [*sorted(self.inbox, key=lambda timed: timed[0]), (60.0, m.Stop())]
        loops.run_ahead(self._engine, self._launch, self)

    def token_times(self, name):
        return [at for at, message in self.sent if isinstance(message, m.Token) and message.request_id == name]

    def monotonic(self):
        return self.now

    time = monotonic

    def receive(self, timeout_s):
        self.now = max(self.now, min([self.now + timeout_s + 1e-7, *(at for at, _ in self.inbox)]))
        messages = [message for at, message in self.inbox if at <= self.now]
        del self.inbox[: len(messages)]
        return messages

    def send(self, *messages):
        self.sent += [(self.now, message) for message in messages]

    def _launch(self, batch, previous):
        self.launched_ahead += previous is not None
        self.now += self.launch_s
        start = max(self.now, self.passes[-1][1])
        end = start + STEP_S + TOKEN_S * sum(work.end - work.start for work in batch)
        self.passes.append((start, end + (30 if start > self.hangs_at else 0)))
        return _Step(self, batch, self.passes[-1][1])


class _Step:
    def __init__(self, card, batch, end):
        self._card, self._batch, self._end = card, batch, end

    def sample(self):
        assert all(work.end <= len(work.sequence.tokens) for work in self._batch), "a grammar would lack a token"

    def ready(self):
        return self._card.now >= self._end

    def read(self):
        self._card.now = max(self._card.now, self._end)
        return [m.SampledToken(0) for work in self._batch if work.samples]


def test_between_decodes_the_card_is_never_idle_and_each_token_leaves_as_its_step_ends(monkeypatch):
    card = Card(monkeypatch)
    name = card.submit(0.0, 30)
    card.run()
    assert all(later[0] == earlier[1] for earlier, later in itertools.pairwise(card.passes[2:]))
    assert card.token_times(name) == pytest.approx([end for _, end in card.passes[1:]], abs=POLL_S)


def ttfts_s(monkeypatch, submit, **shape):
    """Of the request that `submit` names: with steps that run ahead, and with none."""
    results = []
    for quick_s in (pacing.QUICK_LAUNCH_S, 0.0):
        with monkeypatch.context() as patch:
            patch.setattr(pacing, "QUICK_LAUNCH_S", quick_s)
            card = Card(patch, **shape)
            name, at = submit(card)
            card.run()
            assert bool(card.launched_ahead) == bool(quick_s)
            results.append(card.token_times(name)[0] - at)
    return results


@pytest.mark.parametrize("prompt_tokens", [1, 20, 9000])
def test_on_average_an_arrival_waits_only_for_the_lead_of_a_launch_more(monkeypatch, prompt_tokens):
    def arriving(at):
        return lambda card: (card.submit(0.0, 8), (card.submit(at, 1, prompt_tokens), at))[1]

    times_s = [ttfts_s(monkeypatch, arriving(0.1 + part * STEP_S / 10)) for part in range(10)]
    assert sum(ahead - plain for ahead, plain in times_s) / 10 < 3 * LAUNCH_S


def test_a_request_that_waits_for_a_seat_starts_in_the_step_after_it_is_free(monkeypatch):
    card = Card(monkeypatch, running=2)
    _, leaving, waiting = card.submit(0.0, 30), card.submit(0.0, 10), card.submit(0.01, 1)
    card.run()
    assert card.launched_ahead
    assert card.token_times(waiting)[0] - card.token_times(leaving)[-1] < 1.2 * STEP_S


def test_nothing_is_launched_behind_a_first_token(monkeypatch):
    card = Card(monkeypatch)
    card.submit(0.0, 20)
    name = card.submit(0.2, 5, 20)
    card.run()
    (first_at, *_) = card.token_times(name)
    assert min(start for start, _ in card.passes if start >= first_at - POLL_S) >= first_at + LAUNCH_S


def test_a_slow_launch_does_not_hold_up_the_tokens_before_it(monkeypatch):
    card = Card(monkeypatch, launch_s=2 * STEP_S)
    name = card.submit(0.0, 10)
    card.run()
    assert card.token_times(name) == pytest.approx([end for _, end in card.passes[1:]], abs=POLL_S)


def test_a_card_that_hangs_soon_silences_the_engine(monkeypatch):
    card = Card(monkeypatch)
    card.hangs_at = 0.0
    card.submit(0.0, 1)
    card.inbox += [(0.1, m.Ping()), (2.0, m.Ping())]
    card.run()
    assert [round(at, 1) for at, message in card.sent if isinstance(message, m.Ping)] == [0.1, 30.0]
