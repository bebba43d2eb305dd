"""Why a request gets no answer. Frontends put it into their protocol's shape."""

from grpc import StatusCode


class Refusal(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def invalid(message: str) -> Refusal:
    return Refusal(StatusCode.INVALID_ARGUMENT, message)
