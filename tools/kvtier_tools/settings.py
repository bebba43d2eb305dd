"""The settings of `kvtier up`."""

from pydantic import Field

from kvtier.config.settings import ServerSettings
from kvtier_router.settings import FrontendSettings
from kvtier_workers.settings import EngineSettings


class UpSettings(ServerSettings, FrontendSettings, EngineSettings):
    workers: int = Field(1, ge=1, le=256, description="Workers to start.")
