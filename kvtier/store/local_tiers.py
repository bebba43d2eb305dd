"""The tiers that keep blocks on this worker, below the device: the host pool and the disk, with the tenants' rules."""

import itertools
from collections.abc import Callable, Iterator

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import plan_hit
from kvtier.cache.pool import Pool
from kvtier.cache.retention import Retentions
from kvtier.cache.rules import OwnerRules
from kvtier.core.blocks import Policy, RemovalCause, Tier
from kvtier.core.groups import Groups, leaf_key, leaves_to_resume, split_chain
from kvtier.core.keys import Key
from kvtier.store.disk.tier import DiskTier
from kvtier.store.messages import Fetch, FetchEndReason
from kvtier.store.sources import OnBlock, OpenSource


class LocalTiers:
    """With `staging`, the host pool is no tier: it keeps a block only on its way to or from the disk."""

    def __init__(self, host: Pool, disk: DiskTier, *, staging: bool, groups: Groups = ()) -> None:
        self.host = host
        self.disk = disk
        self.staging = staging
        self.groups = groups
        self.directories = {Tier.HOST: host.directory, Tier.DISK: disk.directory}  # fastest first
        self.retentions = {Tier.HOST: Retentions(host.directory), Tier.DISK: disk.retentions}
        self.sources: list[OpenSource] = [lambda fetch: _HostSource(self, fetch), disk.source]
        self.rules = OwnerRules(self._apply_policy)
        self.wall_now = 0.0
        host.directory.drop = self._drop_from_host

    @property
    def is_expiring(self) -> bool:
        """Whether `expire` has more to do at once."""
        return self.host.directory.is_expiring or self.disk.space.is_expiring

    def tier_of(self, key: Key) -> Tier | None:
        """The fastest that has the block."""
        for tier, directory in self.directories.items():
            if key in directory:
                return tier
        return None

    def locate_leaves(self, keys: list[Key]) -> dict[Key, Tier]:
        """The groups' pages for these spine blocks, each with the tier that a fetch would read it from."""
        found: dict[Key, Tier] = {}
        for tier, directory in reversed(self.directories.items()):
            pages = directory.leaves.of(keys)
            alive = filter(directory.__contains__, pages) if directory.is_expiring else pages
            found |= dict.fromkeys(alive, Tier.DISK if self.staging else tier)
        return found

    def resume_point(self, keys: list[Key], has: Callable[[Key], object]) -> int:
        """After how many of a spine's blocks a request could resume at most, with the leaves that `has` says yes to."""

        def find_leaf(group: int, depth: int) -> Tier | None:
            return Tier.HOST if has(leaf_key(keys[depth], group)) else None

        return plan_hit(len(keys) + 1, 1, [(Tier.HOST, len(keys))], (), self.groups, find_leaf).tokens

    def resumable(self, keys: list[Key], has: Callable[[Key], object]) -> tuple[list[Key], list[Key]]:
        """A prompt's spine up to its deepest resume point, and the leaves that a hit on it needs.

        A prompt that ends with a full block resumes one block earlier than a longer one, so those leaves count too.
        """
        leaves = leaves_to_resume(self.groups, keys, end := self.resume_point(keys, has))
        if end == len(keys) and all(map(has, earlier := leaves_to_resume(self.groups, keys, max(end - 1, 0)))):
            leaves = list(dict.fromkeys(leaves + earlier))
        return keys[:end], leaves

    def touch(self, keys: list[Key], used_at: float) -> None:
        for directory in self.directories.values():
            directory.touch(keys, used_at)

    def renew(self, keys: list[Key]) -> None:
        """A request that passes through a retained prefix keeps that resumable, whichever leaves it uses itself."""
        spine = split_chain(keys)[0] if self.groups else []
        for retentions in self.retentions.values():
            retentions.renew(keys)
            if spine:
                ttls_s = [retained.ttl_s if (retained := retentions.of(key)) else 0.0 for key in spine]
                retentions.renew(key for key, _ in self._leaves_at_breakpoints(spine, ttls_s))

    def retain_leaves(self, keys: list[Key], ttls_s: list[float]) -> None:
        """A request that hit past its breakpoints does not offer the leaves that are here for them."""
        spine = split_chain(keys)[0] if self.groups else []
        for key, ttl_s in self._leaves_at_breakpoints(spine, ttls_s[: len(spine)]):
            self.retain([key], ttl_s)

    def retain(self, keys: list[Key], ttl_s: float) -> None:
        """Those of these blocks that are here."""
        for key in keys:
            if entry := self.host.directory.get(key):
                self.write_through(entry, ttl_s)
            elif entry := self.disk.directory.get(key):
                self.disk.retentions.keep(entry, ttl_s)

    def may_write(self, entry: Entry) -> bool:
        """Whether the disk may have this block."""
        return not entry.block.memory_only and self.disk.takes(entry.tenant)

    def write_through(self, entry: Entry, ttl_s: float = 0.0) -> None:
        """Pass a block of the host pool down. The lowest tier that may have it retains it, at no faster one's cost."""
        if self.may_write(entry):
            self.disk.write(entry, ttl_s)
        elif not self.staging:
            self.retentions[Tier.HOST].keep(entry, ttl_s)

    def expire(self, wall_now: float) -> None:
        self.wall_now = wall_now
        self.disk.space.expire(wall_now)
        self.retentions[Tier.HOST].expire(wall_now)
        self.host.expire(wall_now)

    def _leaves_at_breakpoints(self, spine: list[Key], ttls_s: list[float]) -> Iterator[tuple[Key, float]]:
        """Each with its time to live. A breakpoint is where that time drops."""
        for end, (ttl_s, next_ttl_s) in enumerate(itertools.pairwise([*ttls_s, 0.0]), 1):
            if ttl_s > next_ttl_s:
                yield from ((key, ttl_s) for key in leaves_to_resume(self.groups, spine, end))

    def _apply_policy(self, tenant: str, policy: Policy) -> None:
        self.host.directory.limit_age(tenant, policy.max_age_s)
        self.disk.set_policy(tenant, policy)
        quota = policy.retention_quota_blocks
        for retentions in self.retentions.values():
            retentions.set_quota(tenant, quota and quota * (1 + len(self.groups)))  # as for any size in tokens

    def _drop_from_host(self, entry: Entry, cause: RemovalCause) -> None:
        self.retentions[Tier.HOST].drop(entry.block.key)
        self.disk.forgo(entry)
        self.host.directory.remove(entry, cause)


class _HostSource:
    """The block source for what is in the host pool already."""

    def __init__(self, tiers: LocalTiers, fetch: Fetch) -> None:
        self.tier = Tier.DISK if tiers.staging else Tier.HOST
        self._directory = tiers.host.directory
        self._fetch = fetch

    def has(self, index: int) -> bool:
        return self._directory.get(self._fetch.keys[index]) is not None

    def refusal(self, now: float) -> FetchEndReason | None:
        return "skipped" if Tier.HOST in self._fetch.skip else None

    def read(self, index: int, most: int, on_block: OnBlock) -> int:
        entries = self._directory.match(self._fetch.keys[index : index + most])
        for entry in entries:
            on_block(entry, None)
        return len(entries)

    def is_reading(self) -> bool:
        return False

    def is_queueing(self) -> bool:
        return False

    def close(self, now: float, *, was_slow: bool, delivered: bool) -> None:
        """It holds nothing."""
