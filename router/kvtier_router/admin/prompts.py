"""An operator's prompt, parsed by the frontends and prepared exactly like a tenant's request."""

import asyncio
import dataclasses
from dataclasses import dataclass

from kvtier.core.keys import Key
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import WorkerGroup, ranked
from kvtier_router.frontends.readers import READERS, route_of
from kvtier_router.request import FREE_TEXT, Request
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.tenancy.tally import pack_counted
from kvtier_router.tenancy.tenants import Tenant, Tenants
from kvtier_router.text.json_input import parse_object

_ONE_TOKEN = Sampling(max_tokens=1)


@dataclass(frozen=True, slots=True, repr=False)
class PromptBlocks:
    """The keys of a prompt's whole blocks for one group of workers. Groups differ in weights or block size."""

    group: WorkerGroup
    prepared: PreparedRequest
    keys: list[Key]


@dataclass(frozen=True, slots=True, repr=False)
class PreparedPrompt:
    """A prompt, tokenized and keyed for each group of workers that serves its model."""

    tenant: Tenant
    request: Request
    by_group: list[PromptBlocks]  # the first is of the group to which the prompt would be routed

    @property
    def first(self) -> PreparedRequest:
        return self.by_group[0].prepared

    def cacheable(self) -> list[PromptBlocks]:
        """Without the groups for which the prompt is shorter than a block. It refuses if that is all of them."""
        if by_group := [blocks for blocks in self.by_group if blocks.keys]:
            return by_group
        raise invalid(
            f"the prompt has {self.first.prompt_tokens} tokens, and only whole blocks of "
            f"{self.first.model.block_size} are cached; give a longer one"
        )


def find_tenant(tenants: Tenants, name: str) -> Tenant:
    """Without a tenants file, `default` names the tenant `(default)`, which a shell would need quoted."""
    return tenants.find("" if name == "default" and not tenants.path else name)


class PromptReader:
    """Prepares the prompts of admin calls, without adding to the router's caches."""

    def __init__(self, fleet: Fleet, tenants: Tenants) -> None:
        self._fleet = fleet
        self._tenants = tenants

    async def read(self, prompt: pb.Prompt) -> PreparedPrompt:
        tenant = find_tenant(self._tenants, prompt.tenant)
        request = await asyncio.to_thread(self._request, prompt)
        request = dataclasses.replace(request, sampling=_ONE_TOKEN, cache_salt=request.cache_salt or prompt.cache_salt)
        if problem := request.problem():
            raise invalid(problem)
        by_group = []
        for group in ranked(self._fleet.find(request.model), request):
            prepared = await prepare(tenant, request, group, CacheMode.READ_ONLY)
            by_group.append(PromptBlocks(group, prepared, prepared.block_keys()))
        return PreparedPrompt(tenant, request, by_group)

    def _request(self, prompt: pb.Prompt) -> Request:
        kind = prompt.WhichOneof("input")
        if kind is None:
            raise invalid("there is no prompt; give a text, tokens or a request's body")
        if kind in ("text", "tokens"):
            given = prompt.text if kind == "text" else pack_counted(prompt.tokens.ids)
            return Request(prompt.model, given, _ONE_TOKEN, [], "")
        body = parse_object(getattr(prompt, kind).encode())
        if prompt.model:
            body["model"] = prompt.model
        first, *others = READERS["/v1/messages" if kind == "anthropic_body" else route_of(body)](body).requests
        if others:
            raise invalid(f"the body has a batch of {len(others) + 1} prompts; give one")
        return dataclasses.replace(first, output=FREE_TEXT)
