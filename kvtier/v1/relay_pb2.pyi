from kvtier.v1 import admin_pb2 as _admin_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RouterQuestion(_message.Message):
    __slots__ = ("id", "status", "explain", "verify", "reload", "forget", "returned_file")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FILE_FIELD_NUMBER: _ClassVar[int]
    id: str
    status: _admin_pb2.StatusRequest
    explain: _admin_pb2.ExplainRequest
    verify: _admin_pb2.VerifyRequest
    reload: str
    forget: Forget
    returned_file: ReturnedFile
    def __init__(self, id: _Optional[str] = ..., status: _Optional[_Union[_admin_pb2.StatusRequest, _Mapping]] = ..., explain: _Optional[_Union[_admin_pb2.ExplainRequest, _Mapping]] = ..., verify: _Optional[_Union[_admin_pb2.VerifyRequest, _Mapping]] = ..., reload: _Optional[str] = ..., forget: _Optional[_Union[Forget, _Mapping]] = ..., returned_file: _Optional[_Union[ReturnedFile, _Mapping]] = ...) -> None: ...

class ReturnedFile(_message.Message):
    __slots__ = ("base_version", "version")
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    base_version: str
    version: str
    def __init__(self, base_version: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class Forget(_message.Message):
    __slots__ = ("owner", "prefix", "generation", "records")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    owner: str
    prefix: bool
    generation: str
    records: bytes
    def __init__(self, owner: _Optional[str] = ..., prefix: bool = ..., generation: _Optional[str] = ..., records: _Optional[bytes] = ...) -> None: ...

class RouterReply(_message.Message):
    __slots__ = ("problem", "status", "explanation", "verdicts", "workers")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    problem: str
    status: _admin_pb2.RouterStatus
    explanation: _admin_pb2.Explanation
    verdicts: _containers.RepeatedCompositeFieldContainer[_admin_pb2.Verdict]
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, problem: _Optional[str] = ..., status: _Optional[_Union[_admin_pb2.RouterStatus, _Mapping]] = ..., explanation: _Optional[_Union[_admin_pb2.Explanation, _Mapping]] = ..., verdicts: _Optional[_Iterable[_Union[_admin_pb2.Verdict, _Mapping]]] = ..., workers: _Optional[_Iterable[str]] = ...) -> None: ...
