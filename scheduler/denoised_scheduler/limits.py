"""Bounds on jobs that have not started.

Accepted jobs are never dropped, so room for others has to be kept free ahead of need: some for
each heavier class, and beside whatever a tenant or user holds, some in proportion to that.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from denoised_scheduler.values import Flow, Policy, TenantPolicy, Work

KEPT_FREE = 1 / 15
MOST_KEPT_FOR_CLASSES = 1 / 4


@dataclass(frozen=True, slots=True)
class Refusal:
    scope: str
    limit: int
    message: str


class _Tally:
    """Places or bytes held, by each way of grouping jobs."""

    def __init__(self) -> None:
        self._held: Counter[Hashable] = Counter()

    def add(self, flow: Flow, amount: int) -> None:
        for tenant in (None, flow.tenant):
            for priority in (None, flow.priority):
                self._add((tenant, priority), amount)
        self._add((flow.tenant, None, flow.user), amount)

    def of_tenant(self, flow: Flow) -> int:
        return self._held[flow.tenant, None]

    def of_user(self, flow: Flow) -> int:
        return self._held[flow.tenant, None, flow.user]

    def room(self, limit: int, heavier: list[str], tenant: str | None = None) -> int:
        """What is free on the server, or in one tenant, less what heavier classes may need."""
        each = round(limit * min(KEPT_FREE, MOST_KEPT_FOR_CLASSES / max(len(heavier), 1)))
        kept = sum(max(each - self._held[tenant, priority], 0) for priority in heavier)
        return limit - self._held[tenant, None] - kept

    def _add(self, key: Hashable, amount: int) -> None:
        self._held[key] += amount
        if not self._held[key]:
            del self._held[key]


class Limits:
    def __init__(self) -> None:
        self._places = _Tally()
        self._bytes = _Tally()

    def hold(self, work: Work) -> None:
        self._places.add(work.flow, 1)
        self._bytes.add(work.flow, work.queued_bytes)

    def release(self, work: Work) -> None:
        self._places.add(work.flow, -1)
        self._bytes.add(work.flow, -work.queued_bytes)

    def refusal(self, work: Work, policy: Policy, *, moving: bool = False) -> Refusal | None:
        """A job that is moving to a lighter class needs only the room of that class."""
        flow, places = work.flow, self._places
        weight = policy.classes.get(flow.priority, 0)
        heavier = [name for name, other in policy.classes.items() if other > weight]

        def spare(tally: _Tally, *, tenant: bool) -> float:
            if moving:
                return 0
            held = (tally.of_tenant(flow) if tenant else 0) + (flow.user != "") * tally.of_user(
                flow
            )
            return KEPT_FREE * held

        limit = policy.max_queued_per_user
        if flow.user and not moving and places.of_user(flow) >= limit:
            return _refuse("user", "max_queued_per_user", limit, "this user's queue is full")
        limit, setting = _tenant_limit(policy, flow.tenant)
        if places.room(limit, heavier, flow.tenant) - 1 < spare(places, tenant=False):
            return _refuse("tenant", setting, limit, f"this tenant's queue {_NO_ROOM}")
        limit = policy.max_queued
        if places.room(limit, heavier) - 1 < spare(places, tenant=True):
            return _refuse("server", "max_queued", limit, f"the server's queue {_NO_ROOM}")
        limit, needed = policy.max_queued_bytes, work.queued_bytes
        if needed and self._bytes.room(limit, heavier) - needed < spare(self._bytes, tenant=True):
            return _refuse("bytes", "max_queued_bytes", limit, f"the space for uploads {_NO_ROOM}")
        return None


_NO_ROOM = "is full, but for any room kept for other callers and heavier classes"


def _tenant_limit(policy: Policy, tenant: str) -> tuple[int, str]:
    own = policy.tenants.get(tenant, TenantPolicy()).max_queued
    if own is None:
        return policy.max_queued_per_tenant, "max_queued_per_tenant"
    return own, "the tenant's max_queued"


def _refuse(scope: str, setting: str, limit: int, problem: str) -> Refusal:
    return Refusal(scope, limit, f"{problem} ({setting} is {limit}); try again later")
