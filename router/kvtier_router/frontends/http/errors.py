"""Failures as HTTP statuses, in the error shape of the API that was called."""

import math
import secrets

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.failures import as_refusal, release_frames
from kvtier_router.request import ContextOverflow, Json
from kvtier_router.telemetry.record import RequestRecord

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_PROMPT_FIELDS = {"/v1/completions": "prompt", "/v1/chat/completions": "messages", "/v1/responses": "input"}


@web.middleware
async def errors_in_api_shape(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Formats the errors of all routes but those that generate, which have a record of their own."""
    try:
        return await handler(request)
    except Exception as error:
        return error_response(request, error, RequestRecord(secrets.token_hex(8), 0.0))


def error_response(http: web.Request, error: Exception, record: RequestRecord) -> web.Response:
    request_id = record.request_id
    if isinstance(error, web.HTTPNotFound | web.HTTPMethodNotAllowed):
        message = f"there is no route {quoted(f'{http.method} {http.path}')}"
        response = _response(http, error.status, message, request_id)
        if allowed := error.headers.get("Allow"):
            response.headers["Allow"] = allowed
    elif isinstance(error, web.HTTPClientError):
        record.fail(StatusCode.INVALID_ARGUMENT)
        release_frames(error)
        response = _response(http, error.status, error.text or error.reason, request_id)
        response.force_close()  # the rest of the body is unread
    else:
        refusal = as_refusal(error)
        record.fail(refusal.code)
        response = _response(http, _STATUSES.get(refusal.code, 500), refusal, request_id)
        if response.status in (429, 503):
            response.headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after_s or 1)))
        elif response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
    return response


def stream_error(http: web.Request, error: Exception, record: RequestRecord) -> Json:
    """For a stream whose status is already out."""
    refusal = as_refusal(error)
    record.fail(refusal.code)
    return _details(http, _STATUSES.get(refusal.code, 500), refusal)


def json_response(body: Json, request_id: str = "", status: int = 200) -> web.Response:
    headers = id_headers(request_id or secrets.token_hex(8))
    return web.Response(status=status, body=msgspec.json.encode(body), content_type="application/json", headers=headers)


def id_headers(request_id: str) -> dict[str, str]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    return {"x-request-id": request_id, "request-id": request_id}


def _response(http: web.Request, status: int, cause: str | Refusal, request_id: str) -> web.Response:
    body: Json = {"error": _details(http, status, cause)}
    if _is_anthropic(http):
        body = {"type": "error", **body, "request_id": request_id}
    return json_response(body, request_id, status)


def _details(http: web.Request, status: int, cause: str | Refusal) -> Json:
    """Clients know a prompt that is too long by these very words, and some read the numbers in them."""
    overflow = cause if isinstance(cause, ContextOverflow) else None
    message = str(cause).encode(errors="backslashreplace").decode()
    if _is_anthropic(http):
        if overflow:
            message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context_tokens} maximum"
        return {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
    code, param = _OPENAI_CODES.get(status) if isinstance(cause, Refusal) else None, None
    if overflow:
        code, param = "context_length_exceeded", _PROMPT_FIELDS.get(http.path)
        message = (
            f"This model's maximum context length is {overflow.context_tokens} tokens. However, your messages "
            f"resulted in {'' if overflow.exact else 'at least '}{overflow.prompt_tokens} tokens, so the prompt "
            "is too long and exceeds the context window. Please reduce the length of the messages."
        )
    return {
        "message": message,
        "type": _OPENAI_TYPES.get(status, "invalid_request_error"),
        "param": param,
        "code": code,
    }


def _is_anthropic(http: web.Request) -> bool:
    if http.path in _PROMPT_FIELDS:
        return False
    return http.path.startswith("/v1/messages") or "anthropic-version" in http.headers
