"""What the settings of all servers share. Each field is a flag, a `KVTIER_*` variable and a key of the YAML file."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from kvtier.runtime.datadir import secret_file
from kvtier.runtime.logs import LogFormat
from kvtier.runtime.tls import Identity, load_identity


def _path(value: object) -> object:
    if value == "":
        raise ValueError("the path is empty")
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111 (this one never raises)


Port = Annotated[int, Field(ge=0, le=65535)]
UserPath = Annotated[Path, BeforeValidator(_path)]


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    bind: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    data_dir: UserPath = Field("~/.local/share/kvtier", description="The folder for the disk tier and secrets.")  # type: ignore[assignment]
    log_format: LogFormat = Field("text", description="text, or json for one object a line.")
    worker_token_file: UserPath | None = Field(
        None, description="The credential that routers show to workers. Default: made once in the data folder."
    )

    worker_tls_cert: UserPath | None = Field(None, description="This side's certificate, between routers and workers.")
    worker_tls_key: UserPath | None = Field(None, description="The key of that certificate.")
    worker_tls_ca: UserPath | None = Field(None, description="The authority that must have signed the other side's.")

    def worker_identity(self) -> Identity | None:
        return load_identity("--worker-tls", cert=self.worker_tls_cert, key=self.worker_tls_key, ca=self.worker_tls_ca)

    def worker_token_path(self) -> Path:
        return self.worker_token_file or secret_file(self.data_dir, "worker-token")
