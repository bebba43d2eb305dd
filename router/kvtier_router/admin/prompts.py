"""An operator's prompt, read by the frontends' own readers and prepared as a tenant's request is."""

import asyncio
import dataclasses
from dataclasses import dataclass

from kvtier.core.keys import Key, block_keys
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.roster import Group, ranked
from kvtier_router.frontends.anthropic.messages import read_message
from kvtier_router.frontends.json_input import parse_object
from kvtier_router.frontends.openai.chat_completions import read_chat_completion
from kvtier_router.frontends.openai.completions import read_completion
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Request
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.tenancy.tenants import Tenant, Tenants

_ONE_TOKEN = Sampling(max_tokens=1)


@dataclass(frozen=True, slots=True, repr=False)
class Chain:
    """A prompt's whole blocks, as one group of workers names them."""

    group: Group
    job: PreparedRequest
    keys: list[Key]


@dataclass(frozen=True, slots=True, repr=False)
class Asked:
    tenant: Tenant
    request: Request
    chains: list[Chain]  # for each group of the model, the one to which the prompt would go first

    def with_blocks(self) -> list[Chain]:
        if chains := [chain for chain in self.chains if chain.keys]:
            return chains
        job = self.chains[0].job
        raise invalid(
            f"the prompt has {job.prompt_tokens} tokens, and only whole blocks of {job.model.block_size} are cached; "
            "give a longer one"
        )


def find_tenant(tenants: Tenants, name: str) -> Tenant:
    """The brackets of `(default)` would need quoting in a shell."""
    return tenants.find("" if name == "default" and not tenants.path else name)


class Prompts:
    def __init__(self, fleet: Fleet, tenants: Tenants, pipeline: Pipeline) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._pipeline = pipeline

    async def read(self, prompt: pb.Prompt) -> Asked:
        """It adds nothing to the router's caches."""
        tenant = find_tenant(self._tenants, prompt.tenant)
        request = await asyncio.to_thread(self._request, prompt)
        request = dataclasses.replace(request, sampling=_ONE_TOKEN, cache_salt=request.cache_salt or prompt.cache_salt)
        if problem := request.problem():
            raise invalid(problem)
        chains = []
        for group in ranked(self._fleet.find(request.model), request):
            job = await prepare(tenant, request, group, CacheMode.READ_ONLY)
            chains.append(Chain(group, job, block_keys(job.root, job.packed_tokens, job.model.block_size)))
        return Asked(tenant, request, chains)

    def _request(self, prompt: pb.Prompt) -> Request:
        kind = prompt.WhichOneof("input")
        if kind is None:
            raise invalid("there is no prompt; give a text, tokens or a request's body")
        if kind in ("text", "tokens"):
            return Request(prompt.model, prompt.text if kind == "text" else list(prompt.tokens.ids), _ONE_TOKEN, [], "")
        body = parse_object(getattr(prompt, kind).encode())
        if prompt.model:
            body["model"] = prompt.model
        if kind == "anthropic_body":
            return read_message(body, self._pipeline).request
        return (read_chat_completion if "messages" in body else read_completion)(body, self._pipeline).request
