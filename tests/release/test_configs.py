"""The release's config files mean what they meant."""

import pytest

from kvtier_router.settings import RouterSettings
from kvtier_tools.cli.options import read_settings
from kvtier_workers.settings import WorkerSettings
from tests.release.recorded import RECORDED, RELEASE


@pytest.mark.parametrize(("command", "kind"), [("router", RouterSettings), ("worker", WorkerSettings)])
def test_every_key_is_read_as_the_release_read_it(command, kind):
    settings = read_settings(kind, RELEASE / f"{command}.yaml", {})
    assert settings.model_dump(mode="json", exclude_unset=True) == RECORDED[command]
