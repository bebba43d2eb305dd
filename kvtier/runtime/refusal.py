"""How a router or a worker turns a call down. Each protocol puts that into its own shape."""

from grpc import StatusCode


class Refusal(Exception):
    """`retry_after_s` is set for overload, where the same request will work later. `metadata` is for gRPC's trailer."""

    def __init__(
        self,
        code: StatusCode,
        message: str,
        retry_after_s: float | None = None,
        metadata: tuple[tuple[str, str], ...] = (),
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.metadata = metadata


def invalid(message: str) -> Refusal:
    return Refusal(StatusCode.INVALID_ARGUMENT, message)
