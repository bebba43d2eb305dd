"""Why a request gets no answer. Frontends put it into their protocol's shape."""

from grpc import StatusCode


class Refusal(Exception):
    """`retry_after_s` is set for overload, where the same request will work later."""

    def __init__(self, code: StatusCode, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s


def invalid(message: str) -> Refusal:
    return Refusal(StatusCode.INVALID_ARGUMENT, message)
