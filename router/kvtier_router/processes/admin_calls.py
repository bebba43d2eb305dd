"""An admin call that a secondary takes is made in the primary, under the caller's own token and address."""

from collections.abc import Awaitable, Callable

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from kvtier.runtime.grpc_server import Context, bearer
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier_router.admin.door import RelayedContext
from kvtier_router.processes.channel import AdminCall, Channel

_METHODS = admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods_by_name


class AdminProxy(AdminServicer):
    def __init__(self, primary: Channel) -> None:
        self._primary = primary
        for method in _METHODS:
            setattr(self, method, self._forwarding(method))

    def _forwarding(self, method: str) -> Callable[[Message, Context], Awaitable[Message]]:
        response = GetMessageClass(_METHODS[method].output_type)

        async def forward(request: Message, context: Context) -> Message:
            call = AdminCall(method, request.SerializeToString(), bearer(context) or "", context.peer())
            try:
                return response.FromString(await self._primary.call(call))
            except Refusal as refusal:
                await context.abort(refusal.code, refusal.message)

        return forward


async def make_call(admin: AdminServicer, call: AdminCall) -> bytes:
    request = GetMessageClass(_METHODS[call.method].input_type).FromString(call.request)
    response: Message = await getattr(admin, call.method)(request, RelayedContext(call.token, call.peer))
    return response.SerializeToString()
