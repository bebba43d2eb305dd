"""What a connector must know of the vLLM around it, and cannot see in the config that it is given.

A dense model's replica is told that it is alone, and a `MultiConnector`'s child sees only its own settings. So
`early` notes both in the connector's extra config, while vLLM builds its config.
"""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

DEPLOYMENT_KEY = "_kvtier_deployment"

_REPLICA_SUFFIX = re.compile(r"_dp\d+$")  # vLLM adds it to a replica's engine id


@dataclass(frozen=True, slots=True)
class Deployment:
    name: str  # the same in all processes of one vLLM
    replicas: int  # on this machine
    has_siblings: bool = False  # it is one of a `MultiConnector`'s

    @classmethod
    def of(cls, config: Any) -> Self:
        transfer = config.kv_transfer_config
        if noted := transfer.kv_connector_extra_config.get(DEPLOYMENT_KEY):
            return cls(**noted)
        name, is_replica = _REPLICA_SUFFIX.subn("", transfer.engine_id)
        replicas = max(config.parallel_config.data_parallel_size_local, 2) if is_replica else 1
        return cls(f"{name} {transfer.kv_connector_extra_config.get('data_dir')}", replicas)

    def address(self, purpose: str) -> str:
        """Of a socket that is no file."""
        return f"\0kvtier-{hashlib.sha256(self.name.encode()).hexdigest()[:32]}-{purpose}"
