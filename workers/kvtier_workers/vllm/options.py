"""The settings in `kv_connector_extra_config`."""

import difflib
from typing import Any

from pydantic import ValidationError

from kvtier.config.yamlfile import first_problem
from kvtier.core.errors import SetupError, quoted
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.deployment import DEPLOYMENT_KEY

_OPTIONS = (
    "data_dir", "host_cache", "disk_cache", "disk_dirs", "disk_compression", "disk_key_file", "disk_writes_per_day",
    "eviction", "load_policy", "local_workers",
)  # fmt: skip


def read_options(extra_config: dict[str, Any]) -> WorkerSettings:
    options = {name: value for name, value in extra_config.items() if name != DEPLOYMENT_KEY}
    for name in options:
        if name not in _OPTIONS:
            close = difflib.get_close_matches(name.lower(), _OPTIONS, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(_OPTIONS)}"
            raise SetupError(f"kv_connector_extra_config has the unknown key {quoted(name)}; {hint}")
    try:
        settings = WorkerSettings.model_validate(options)
    except ValidationError as error:
        (key, *_), reason = first_problem(error)
        raise SetupError(f"{key} in kv_connector_extra_config: {reason}") from None
    settings.disk_secrets()  # so that a bad key file is refused now
    return settings
