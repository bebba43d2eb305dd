import pytest
import typer
from typer.testing import CliRunner

from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError
from kvtier_router.settings import RouterSettings
from kvtier_tools.cli.options import settings_command
from kvtier_tools.settings import UpSettings


@pytest.fixture
def parse(tmp_path):
    def parse(*flags, config=None, kind=UpSettings, **variables):
        seen, app = [], typer.Typer()
        app.command()(settings_command(kind, seen.append))
        if config is not None:
            (tmp_path / "config.yaml").write_text(config)
            flags += ("--config", str(tmp_path / "config.yaml"))
        CliRunner().invoke(app, flags, env=variables, catch_exceptions=False)
        return seen[0]

    return parse


def test_a_flag_beats_a_variable_which_beats_the_file(parse):
    config = "workers: 2\nblock-size: 2\nhost_cache: 2GB\nallow_open_access: yes\n"
    settings = parse("--workers", "4", config=config, KVTIER_WORKERS="3", KVTIER_BLOCK_SIZE="3")
    assert (settings.workers, settings.block_size, settings.host_cache) == (4, 3, Size(2 * 10**9))
    assert settings.allow_open_access


def test_one_file_serves_every_command(parse):
    settings = parse(config="model: m\nworker_addresses: [a:1, b:2]\n", kind=RouterSettings)
    assert settings.worker_addresses == parse("--worker-addresses", "a:1, b:2,", kind=RouterSettings).worker_addresses


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--host-cache", "lots"], None, "--host-cache: 'lots' is not a size"),
        (["--device-cache", "0"], None, "--device-cache: the device pool cannot be 0"),
        (["--grpc-port", "99999"], None, "--grpc-port: '99999' should be less than or equal to 65535"),
        (["--dtype", "int8"], None, "--dtype: 'int8' should be 'auto'"),
        (["--workers", "0"], None, "--workers: '0' should be greater"),
        (["--device", "tpu"], None, "'tpu' is not auto, cpu"),
        ([], "host_cahce: 1GB", "unknown key 'host_cahce'; did you mean host_cache"),
        ([], "dtype: [a]", "dtype in .*config.yaml"),
        ([], "tenants:", "tenants in .* has no value"),
        ([], "block_size: 1\nblock-size: 2", "sets block_size twice"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(parse, flags, config, cause):
    with pytest.raises(SetupError, match=cause):
        parse(*flags, config=config)
