"""What the scheduler half says to its tiers, or to the worker's process, beyond what any engine says."""

from kvtier.core.message import Message
from kvtier.store import messages as tiers
from kvtier_workers import messages as m

TICKET = "kvtier_ticket"
CALLER = "kvtier_caller"  # this and the next are among a request's extra arguments
GRAMMAR = "kvtier_grammar"
WORKER_SCHEDULERS = tuple(
    f"kvtier_workers.vllm.scheduler.fair.{name}" for name in ("FairScheduler", "FairAsyncScheduler")
)
WORKER_KEY = "_kvtier_worker"  # in the connector's extra config: how to reach the worker that started vLLM


class Ticket(Message, frozen=True):
    """It goes ahead of a request. The vLLM request whose `TICKET` parameter is `ticket_id` takes it up."""

    ticket_id: str
    params: m.CacheParams


class Reported(Message, frozen=True):
    """Sent before the step that samples the request's first token."""

    ticket: str
    report: m.Report


class Stopped(Message, frozen=True):
    """After a `Stop`: the host has every block that it is to get. From standalone tiers: others still use them."""


class Joined(Message, frozen=True):
    """From tiers that another replica has started: their process, and its descriptor of the host pool."""

    pid: int
    host_fd: int


class Clear(Message, frozen=True):
    """Purge everything. It is sent back when that is done."""


class ResetDevice(Message, frozen=True):
    """From the service: empty vLLM's own cache."""


ToStore = tiers.FromEngine | m.Changes | m.Lookup | m.Ping
FromStore = tiers.ToEngine | tiers.Command | m.Held | m.Ping
ToScheduler = FromStore | m.Attach | m.Failed | Ticket | m.Cancel | m.Stop | Clear | Joined | Stopped
FromScheduler = ToStore | m.CacheSpec | m.Failed | m.Progress | m.Aborted | Reported | Stopped
