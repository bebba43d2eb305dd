"""`/v1/models`. Both SDKs call the one path, so each object has the fields of both."""

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.exchange import Json


def describe_models(names: list[str]) -> Json:
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"object": "list", "data": list(map(_model, names)), "has_more": False, "first_id": first, "last_id": last}


def describe_model(name: str, names: list[str]) -> Json:
    if name not in names:
        raise Refusal(StatusCode.NOT_FOUND, f"the model {quoted(name)} is unknown; /v1/models lists those served")
    return _model(name)


def _model(name: str) -> Json:
    """A model's date is unknown, which the epoch stands for."""
    openai = {"object": "model", "created": 0, "owned_by": "kvtier"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, **openai, **anthropic}
