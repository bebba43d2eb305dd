from kvtier.core.watch_digest import DIGEST_MODULUS
from kvtier_router.index.index import Index


def mirror_of(adverts, mirror=None):
    mirror = Index().mirror() if mirror is None else mirror
    for advert in adverts:
        mirror.apply(b"".join(advert.keys), advert.tiers)
    return mirror


def holds(mirror, tiers_by_key):
    """Whether it has these blocks in these tiers, and no others."""
    return len(mirror) == len(tiers_by_key) and all(mirror.tiers_of(key) == t for key, t in tiers_by_key.items())


def digest_of(mirror):
    return sum(mirror.digests()) % DIGEST_MODULUS
