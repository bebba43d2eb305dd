"""A router's one reply to a question, from the replies of all its processes."""

import asyncio
from collections.abc import Mapping

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.relay_pb2 import RouterQuestion, RouterReply
from kvtier_router.admin.local_router import LocalRouter
from kvtier_router.admin.purging import FORGET_S
from kvtier_router.admin.reports import ANSWER_S
from kvtier_router.admin.tenants.agreement import RELOAD_S
from kvtier_router.admin.verifying import VERIFY_S
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.processes.channel import Channel, Question
from kvtier_router.tenancy.tenants import Tenants

_TIMES_S = {"verify": VERIFY_S + ANSWER_S, "reload": RELOAD_S, "forget": FORGET_S}  # how long a reply may take
_SPARE_S = 0.25  # so that whoever asks learns which process was late


def request_prefix(router_id: str, number: int) -> str:
    """Of fixed length, so that no process's is the start of another's: 3fa2c01b-0217 is request 17 of process 2."""
    return f"{router_id}-{number:02}"


class WholeRouter(LocalRouter):
    """Answers for all of a router's processes. It runs in the primary. `secondaries` are by number."""

    def __init__(self, fleet: Fleet, tenants: Tenants, pipeline: Pipeline, secondaries: Mapping[int, Channel]) -> None:
        super().__init__(fleet, tenants, pipeline)
        self._secondaries = secondaries

    async def answer(self, question: RouterQuestion) -> RouterReply:
        if question.HasField("explain"):
            for number in self._secondaries:
                if question.explain.request_id.startswith(request_prefix(self._fleet.router_id, number)):
                    return await self._ask(number, question)
            return await super().answer(question)
        replies = await asyncio.gather(super().answer(question), *(self._ask(n, question) for n in self._secondaries))
        whole = RouterReply(
            problem=next((reply.problem for reply in replies if reply.problem), ""),
            verdicts=_worst_verdicts(replies),
            workers=sorted({name for reply in replies for name in reply.workers}),
        )
        if replies[0].HasField("status") and not whole.problem:
            whole.status.CopyFrom(await self._joined([reply.status for reply in replies], question.reload))
        return whole

    async def collect(self) -> None:
        """Bring the metrics up to date. What a late secondary reports is counted when it comes."""
        await self.answer(RouterQuestion(status=pb.StatusRequest()))

    async def _ask(self, number: int, question: RouterQuestion) -> RouterReply:
        timeout_s = _TIMES_S.get(question.WhichOneof("kind") or "", ANSWER_S) - _SPARE_S
        try:
            async with asyncio.timeout(timeout_s):
                reply = await self._secondaries[number].call(Question(question.SerializeToString()))
        except TimeoutError:
            return RouterReply(problem=f"its process {number} did not answer within {timeout_s:g} s")
        except Refusal as refusal:
            return RouterReply(problem=refusal.message)
        return RouterReply.FromString(reply)

    async def _joined(self, statuses: list[pb.RouterStatus], expected_version: str) -> pb.RouterStatus:
        """A tenants file is in force only once it is so in every process: until then, an older one is shown."""
        whole = statuses[0]
        if len({status.tenants_version for status in statuses}) > 1:
            latest = await self._tenants.version_on_disk()
            whole = min(statuses, key=lambda s: (s.tenants_version == latest, s.tenants_version == expected_version))
        whole.tenants_problem = max(status.tenants_problem for status in statuses)
        whole.serving_workers = min(status.serving_workers for status in statuses)
        whole.uptime_s, whole.processes = statuses[0].uptime_s, len(statuses)
        whole.traffic.CopyFrom(self._pipeline.telemetry.traffic())  # each secondary has reported before its reply
        return whole


def _worst_verdicts(replies: list[RouterReply]) -> list[pb.Verdict]:
    """For each worker, those of the first process that has found a fault, or else the primary's."""
    by_worker: dict[str, list[pb.Verdict]] = {}  # two workers may have one name
    for reply in replies:
        own: dict[str, list[pb.Verdict]] = {}
        for verdict in reply.verdicts:
            own.setdefault(verdict.worker, []).append(verdict)
        for worker, verdicts in own.items():
            known = by_worker.setdefault(worker, verdicts)
            if all(verdict.equal for verdict in known) and not all(verdict.equal for verdict in verdicts):
                by_worker[worker] = verdicts
    return [verdict for verdicts in by_worker.values() for verdict in verdicts]
