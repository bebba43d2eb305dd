"""The routes that generate, and what reads the body of each. `kvtier admin` and `kvtier lint` use these too."""

from kvtier_router.frontends.anthropic.messages import read_message
from kvtier_router.frontends.exchange import Reader
from kvtier_router.frontends.openai.chat_completions import read_chat_completion
from kvtier_router.frontends.openai.completions import read_completion
from kvtier_router.frontends.openai.responses import read_response
from kvtier_router.request import Json

READERS: dict[str, Reader] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat_completion,
    "/v1/responses": read_response,
    "/v1/messages": read_message,
}


def route_of(openai_body: Json) -> str:
    if openai_body.get("messages") is not None:
        return "/v1/chat/completions"
    return "/v1/completions" if openai_body.get("input") is None else "/v1/responses"
