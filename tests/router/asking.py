"""Requests straight into a pipeline."""

import contextlib

from kvtier.core.keys import pack_tokens
from kvtier.core.sampling import Sampling
from kvtier_router.request import Request
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenant

PROMPT = list(range(20))


def packed(prompt):
    return pack_tokens(prompt) if isinstance(prompt, list) else prompt


def stream(pipeline, prompt=PROMPT, tokens=12, *, tenant="a", model="", stop=(), sampling=(), **options):
    request = Request(model, packed(prompt), Sampling(tokens, **dict(sampling)), list(stop), "", **options)
    return pipeline.generate(Tenant(tenant, tenant, "", tenant.encode(), CacheSwitch()), request)


async def rest(deltas):
    async with contextlib.aclosing(deltas):
        return [delta async for delta in deltas]


async def ask(pipeline, *arguments, **options):
    return await rest(stream(pipeline, *arguments, **options))


def ids(deltas):
    return [delta.token_id for delta in deltas]


def loads(fleet):
    return [len(session.view.load()) for session in fleet.sessions]
