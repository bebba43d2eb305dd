"""Failures as HTTP statuses, in the error shape of the API that was called."""

import math
import secrets

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier_router.frontends.exchange import Json
from kvtier_router.frontends.failures import as_refusal
from kvtier_router.frontends.sse import data_event, typed_event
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
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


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
        response = _response(http, error.status, error.text or error.reason, request_id)
        response.force_close()  # the rest of the body is unread
    else:
        refusal = as_refusal(error)
        record.fail(refusal.code)
        response = _response(http, _STATUSES.get(refusal.code, 500), refusal.message, request_id)
        if response.status in (429, 503):
            response.headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after_s or 1)))
        elif response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
    return response


def error_event(http: web.Request, error: Exception, record: RequestRecord) -> bytes:
    """For a stream whose status is already out."""
    refusal = as_refusal(error)
    record.fail(refusal.code)
    details = _details(http, _STATUSES.get(refusal.code, 500), refusal.message)
    return typed_event("error", error=details) if _is_anthropic(http) else data_event({"error": details})


def json_response(body: Json, request_id: str = "", status: int = 200) -> web.Response:
    headers = id_headers(request_id or secrets.token_hex(8))
    return web.Response(status=status, body=msgspec.json.encode(body), content_type="application/json", headers=headers)


def id_headers(request_id: str) -> dict[str, str]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    return {"x-request-id": request_id, "request-id": request_id}


def _response(http: web.Request, status: int, message: str, request_id: str) -> web.Response:
    body: Json = {"error": _details(http, status, message)}
    if _is_anthropic(http):
        body = {"type": "error", **body, "request_id": request_id}
    return json_response(body, request_id, status)


def _details(http: web.Request, status: int, message: str) -> Json:
    message = message.encode(errors="backslashreplace").decode()
    if _is_anthropic(http):
        return {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"message": message, "type": kind, "param": None, "code": _OPENAI_CODES.get(status)}


def _is_anthropic(http: web.Request) -> bool:
    if http.path.endswith("/completions"):
        return False
    return http.path.startswith("/v1/messages") or "anthropic-version" in http.headers
