"""Each owner's rules, as one part of a worker knows them."""

from collections.abc import Callable, Mapping

from kvtier.core.blocks import Policy

_NO_RULES = Policy()


class OwnerRules:
    """The strictest of what routers have pushed and what the owner's latest request carried.

    Either may be the newer one, so neither undoes the other. `on_change` gets each owner whose rules have changed.
    """

    def __init__(self, on_change: Callable[[str, Policy], None]) -> None:
        self.policies: dict[str, Policy] = {}  # of the owners that have any rule
        self._on_change = on_change
        self._pushed: Mapping[str, Policy] = {}
        self._carried: dict[str, Policy] = {}  # where that was not what had been pushed

    def of(self, tenant: str) -> Policy:
        return self.policies.get(tenant, _NO_RULES)

    def push(self, policies: Mapping[str, Policy]) -> None:
        """These replace the last set."""
        before, self._pushed = self._pushed, dict(policies)
        for tenant, policy in policies.items():
            if before.get(tenant) != policy:
                self._review(tenant)
        for tenant in before:
            if tenant not in policies:
                self._review(tenant)

    def carry(self, tenant: str, policy: Policy) -> None:
        if policy != self._carried.get(tenant, self._pushed.get(tenant, _NO_RULES)):
            self._carried[tenant] = policy
            self._review(tenant)

    def _review(self, tenant: str) -> None:
        policy = self._pushed.get(tenant, _NO_RULES)
        if (carried := self._carried.pop(tenant, policy)) != policy:
            self._carried[tenant] = carried
            policy = policy.within(carried)
        if policy != self.of(tenant):
            if policy == _NO_RULES:
                del self.policies[tenant]
            else:
                self.policies[tenant] = policy
            self._on_change(tenant, policy)
