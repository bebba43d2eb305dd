"""Who may reach a router: checked before anything is started."""

from kvtier.addresses import is_loopback
from kvtier.datadir import read_secret, secret_file
from kvtier.errors import SetupError
from kvtier_router.settings import RouterSettings
from kvtier_router.switch import Switch
from kvtier_router.tenants import Tenants


def load_tenants(settings: RouterSettings, ip: str) -> Tenants:
    if not (settings.tenants or settings.allow_open_access or is_loopback(ip)):
        raise SetupError(
            f"--bind {ip} would serve anyone who can reach it; give --tenants FILE, or --allow-open-access if intended"
        )
    secret = read_secret(settings.salt_secret_file or secret_file(settings.data_dir, "salt-secret"))
    return Tenants(settings.tenants, secret.encode(), Switch(settings.cache_mode, settings.cache_percent))
