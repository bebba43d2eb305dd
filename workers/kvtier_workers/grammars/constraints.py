"""An engine's answers that follow a grammar, and their masks, which other processes compute.

A mask is computed during the pass whose logits it masks. If it is late, the step goes on without it, and the engine
throws that answer's token away. For a while the tenant's answers then enter a step only with their masks in hand.
"""

import contextlib
import itertools
import logging
import math
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kvtier.core.units import MIB
from kvtier_workers.grammars import memory
from kvtier_workers.grammars import messages as g
from kvtier_workers.grammars.links import ForkServer, MaskLink
from kvtier_workers.messages import SamplingError

log = logging.getLogger(__name__)

GRACE_S = 0.1  # the longest that a step waits for masks
_FAIR_WAIT_S = 0.025  # the longest that it may keep waiting, if it has other tenants' work
_PAUSE_FACTOR = 10  # after a longer wait, no step waits for that tenant for so many times as long
_HOG_S = 0.1  # then a process yields the cores to the model
_HOG_NICENESS = 10
_SILENT_S = 60.0  # for a process that hangs without using its CPU time
_MAX_UNSTARTED = 64  # compiled grammars of a tenant's requests that wait
_MAX_PROCESSES = 128  # more tenants share them
_MAX_IDLE_PROCESSES = 8
_SEND_POLL_S = 0.005
_WEIGH_EVERY_S = 0.05
_NO_PROCESS = SamplingError("the worker cannot run a process for grammars; see its log")


@dataclass(slots=True, eq=False)
class Constraint:
    """One answer. When its latest ask has been answered, it has `masks` or an `error`."""

    answer_id: int
    grammar: str
    end_token_ids: tuple[int, ...]
    process: "_Process"
    tokens: list[int] = field(default_factory=list)
    may_end: bool = True
    draft: list[int] = field(default_factory=list)
    masks: list[bytes] | None = None
    error: SamplingError | None = None
    is_late: bool = True  # no step is to wait for this mask; so it is with the first, which needs the compiler
    sent_tokens: int | None = None  # None unless the process has its grammar
    next_error: SamplingError | None = None  # the reply to its next ask

    @property
    def is_wary(self) -> bool:
        """Whether it may enter a step only with its mask in hand."""
        return self.is_late or self.process.is_wary


class _Process:
    """A tenant's mask process, over all its restarts."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self.link: MaskLink | None = None
        self.pid = 0  # until it has spoken
        self.constraints: dict[int, Constraint] = {}
        self.asked: dict[int, Constraint] = {}
        self.wary_until = -math.inf
        self.is_wary = False
        self.is_hog = False
        self._unsent: dict[int, Constraint] = {}
        self._unstarted: set[int] = set()
        self._began: int | None = None  # the answer that it works on
        self._heard_at = 0.0

    def ask(self, constraint: Constraint) -> None:
        if constraint.next_error:
            constraint.error = constraint.next_error
        else:
            self._unsent[constraint.answer_id] = constraint

    def close(self, constraint: Constraint) -> None:
        was_asked = constraint.answer_id in self.asked
        for table in (self.constraints, self.asked, self._unsent):
            table.pop(constraint.answer_id, None)
        self._unstarted.discard(constraint.answer_id)
        if self.link and constraint.sent_tokens is not None:
            self.link.outbox.append(g.Close(constraint.answer_id))
        if not self.constraints:
            self.exchange(time.monotonic())
            if was_asked or self._began:
                self.stop()

    def exchange(self, now: float) -> None:
        self.is_wary = now < self.wary_until
        if not (self.asked or self._began):
            self._heard_at = now
        try:
            for constraint in list(self._unsent.values()):
                if constraint.tokens or len(self._unstarted) < _MAX_UNSTARTED:
                    self._send(constraint)
        except OSError as error:
            log.error("cannot start a process for grammars: %s", error)
            self._lose_process()
        if not (link := self.link):
            return
        for reply in link.exchange():
            self._hear(reply, now)
        if link.is_broken or now - self._heard_at > _SILENT_S:
            if not self.pid:
                log.error("no process for grammars; the fork server has exit status %s", self._server.exit_status())
            self._lose_process()
        elif self._began and now - self._heard_at > _HOG_S and not self.is_hog:
            self.is_hog = True
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.pid, os.getpriority(os.PRIO_PROCESS, 0) + _HOG_NICENESS)

    def evict(self, error: SamplingError) -> None:
        """End it, and fail the answers whose grammars it has. Those that it has not been sent go on in a new one."""
        for answer_id, constraint in self.constraints.items():
            if constraint.sent_tokens is not None:
                constraint.next_error, constraint.sent_tokens = error, None
                if self.asked.pop(answer_id, None) or self._unsent.pop(answer_id, None):
                    constraint.error = error
        self._unstarted.clear()
        self.stop()

    def stop(self) -> None:
        if self.link:
            if self._began and not self.link.is_broken:
                with contextlib.suppress(OSError):
                    os.kill(self.pid, signal.SIGKILL)
            self.link.close()
        self.link, self.pid, self._began, self.is_hog = None, 0, None, False

    def _send(self, constraint: Constraint) -> None:
        answer_id, sent = constraint.answer_id, constraint.sent_tokens
        first = (constraint.grammar, constraint.end_token_ids) if sent is None else ("", ())
        self.link = self.link or self._server.fork()
        self.link.outbox.append(
            g.Ask(answer_id, constraint.tokens[sent:], constraint.may_end, constraint.draft, *first)
        )
        constraint.sent_tokens = len(constraint.tokens)
        self.asked[answer_id] = self._unsent.pop(answer_id)
        (self._unstarted.discard if constraint.tokens else self._unstarted.add)(answer_id)

    def _hear(self, reply: g.Reply, now: float) -> None:
        self._heard_at, self._began = now, None
        if isinstance(reply, g.Began):
            self._began, self.pid = reply.answer_id, reply.pid
            return
        if not (constraint := self.asked.pop(reply.answer_id, None)):
            return
        if isinstance(reply, g.Masks):
            constraint.masks, constraint.is_late = reply.bits, False
        else:
            constraint.error = SamplingError(reply.reason, bad_request=True)

    def _lose_process(self) -> None:
        """The other answers go on in a new one, which computes their states again from their tokens."""
        culprit = self.asked.get(self._began or 0)
        pending, self._unsent = {**self.asked, **self._unsent}, {}
        for constraint in pending.values():
            if not self.pid:
                constraint.error = _NO_PROCESS
            elif culprit and (constraint.grammar, constraint.tokens) == (culprit.grammar, culprit.tokens):
                constraint.error = _over_limit(culprit, self._server.memory_bytes)
            else:
                constraint.is_late = True
                self.ask(constraint)
        for constraint in self.constraints.values():
            constraint.sent_tokens = None
        self.asked.clear()
        self._unstarted.clear()
        self.stop()


class Constraints:
    """For one thread. Only `wait` takes time."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int) -> None:
        self._server = ForkServer(tokenizer_json, vocab_size, memory.total_bytes())
        self._weigh_at = -math.inf
        self._ids = itertools.count(1)
        self._processes: dict[str, _Process] = {}  # by tenant, the least recently used first

    def open(self, tenant: str, grammar: str, end_token_ids: Iterable[int]) -> Constraint:
        idle = [name for name, process in self._processes.items() if not process.constraints]
        for number, name in enumerate(reversed(idle)):
            if self._processes[name].is_hog or number >= _MAX_IDLE_PROCESSES:  # no process can get its priority back
                self._processes.pop(name).stop()
        if tenant not in self._processes and len(self._processes) >= _MAX_PROCESSES:
            tenant = min(self._processes, key=lambda name: len(self._processes[name].constraints))
        process = self._processes.pop(tenant) if tenant in self._processes else _Process(self._server)
        self._processes[tenant] = process
        constraint = Constraint(next(self._ids), grammar, tuple(sorted(end_token_ids)), process)
        process.constraints[constraint.answer_id] = constraint
        return constraint

    def ask(self, constraint: Constraint, tokens: Sequence[int], *, may_end: bool, draft: Sequence[int] = ()) -> None:
        """For the mask after so many more tokens. The previous ask must have been answered."""
        constraint.tokens += tokens
        constraint.may_end, constraint.draft, constraint.masks = may_end, list(draft), None
        constraint.process.ask(constraint)

    def close(self, constraint: Constraint) -> None:
        constraint.process.close(constraint)

    def poll(self) -> None:
        now = time.monotonic()
        for process in self._processes.values():
            if process.constraints:
                process.exchange(now)
        if self._processes and now >= self._weigh_at:
            self._weigh_at = now + _WEIGH_EVERY_S
            self._keep_within_memory()

    def _keep_within_memory(self) -> None:
        """Idle processes go first, since that fails no request. Then the largest."""
        processes, most = [process for process in self._processes.values() if process.pid], self._server.memory_bytes
        sizes = dict(zip(processes, memory.own_bytes([each.pid for each in processes], self._server.pid), strict=True))
        while sum(sizes.values()) > most:
            process = max(sizes, key=lambda each: (not each.constraints, sizes[each]))
            size = sizes.pop(process)
            if process.constraints:
                log.warning("grammars need over %d MiB; ended the largest process, of %d MiB", most // MIB, size // MIB)
            process.evict(_over_total(most))

    def wait(self, constraints: Sequence[Constraint], *, for_others: bool) -> None:
        """For a step's masks. Those that it lacks afterwards are late. `for_others`: it has several tenants' work."""
        began_at = time.monotonic()
        awaited = {each.process for each in constraints if not (each.masks or each.error)}
        while awaited:
            now = time.monotonic()
            for process in awaited:
                process.exchange(now)
                if now - began_at > (_FAIR_WAIT_S if for_others else GRACE_S):
                    process.wary_until = now + _PAUSE_FACTOR * (now - began_at)
            missing = [each for each in constraints if not (each.masks or each.error)]
            if now - began_at > GRACE_S:
                for constraint in missing:
                    constraint.is_late = True
                return
            if awaited := {each.process for each in missing}:
                with selectors.PollSelector() as selector:
                    for link in filter(None, (process.link for process in awaited)):
                        selector.register(link.socket, selectors.EVENT_READ)
                    selector.select(_SEND_POLL_S)


def _over_total(memory_bytes: int) -> SamplingError:
    return SamplingError(
        f"the grammar cannot be enforced: the worker's grammars need more than {memory_bytes // MIB} MiB, and this "
        "tenant's need the most; send fewer at once, or simplify the schemas",
        bad_request=True,
    )


def _over_limit(culprit: Constraint, memory_bytes: int) -> SamplingError:
    work = f"after {len(culprit.tokens)} tokens, finding the next ones" if culprit.tokens else "compiling it"
    return SamplingError(
        f"the grammar cannot be enforced: {work} takes more than {g.CPU_S:g} s or {memory_bytes // MIB} MiB; "
        "simplify the schema, such as its `multipleOf`, patterns and length limits",
        bad_request=True,
    )
