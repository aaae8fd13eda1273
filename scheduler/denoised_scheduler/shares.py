"""The fairness rule: weighted fair queueing over device-seconds, by class, tenant and user.

It knows nothing of jobs or devices, so whatever holds the jobs can use it to order them.
"""

import heapq
import math
from collections.abc import Iterator

from sortedcontainers import SortedList

from denoised_scheduler.values import Flow, Policy, TenantPolicy

# So many idle accounts outlive their debts, which keeps the rates of regular callers known.
IDLE_ACCOUNTS_KEPT = 64


class Account:
    """A class, a tenant within a class, or a user within that tenant."""

    __slots__ = (
        *("_children", "_rate", "_rate_at", "backlog", "booked", "live", "name"),
        *("served", "siblings", "turn", "waiting", "weight"),
    )

    def __init__(self, name: str, weight: float, siblings: "Siblings") -> None:
        self.name = name
        self.weight = weight
        self.siblings = siblings
        self.served = siblings.clock  # measured seconds over weight
        self.booked = 0.0  # seconds that its running jobs are about to use
        self.live = 0
        self.waiting = 0
        self.backlog = 0.0  # the sizes of its waiting jobs
        self.turn = 0  # breaks ties in order of arrival
        self._rate = self._rate_at = 0.0
        self._children: Siblings | None = None

    def __lt__(self, other: "Account") -> bool:
        return self.name < other.name

    @property
    def children(self) -> "Siblings":
        if self._children is None:
            self._children = Siblings()
        return self._children

    @property
    def tag(self) -> float:
        """The lowest goes next. Bookings stop one account from taking every free device."""
        served = self.served if self.waiting else max(self.served, self.siblings.clock)
        return served + self.booked / self.weight

    def rate(self, now: float, window: float) -> float:
        """How many devices it has kept busy of late."""
        return self._rate * math.exp(min(self._rate_at - now, 0) / window)

    def note_use(self, seconds: float, now: float, window: float) -> None:
        self._rate = max(self.rate(now, window) + seconds / window, 0)
        self._rate_at = now


Path = tuple[Account, Account, Account]
Entry = tuple[float, int, Account]


class Siblings:
    """Accounts that compete with each other, and the clock at which a newcomer joins them."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.clock = 0.0  # what an account that always had work would have been served
        self.live_weight = 0.0
        self._ranking = SortedList()
        self._entries: dict[Account, Entry] = {}
        self._moved: set[Account] = set()
        self._charged = 0.0
        self._most_served = 0.0
        self._idle: list[tuple[float, str]] = []
        self._idle_names: set[str] = set()

    def ranking(self) -> SortedList:
        """An Entry for each account with waiting work, the most owed first."""
        self.catch_up()
        return self._ranking

    def move(self, account: Account) -> None:
        self._moved.add(account)

    def charge(self, account: Account, seconds: float) -> None:
        account.served += seconds / account.weight
        self._charged += seconds
        self._most_served = max(self._most_served, account.served)
        self._moved.add(account)

    def rest(self, account: Account) -> None:
        if account.name not in self._idle_names:
            self._idle_names.add(account.name)
            heapq.heappush(self._idle, (account.served, account.name))
        self._drop_paid_up()

    def catch_up(self) -> None:
        """Sorting waits until somebody looks, so a batch's charges cost one move an account."""
        for account in self._moved:
            if entry := self._entries.pop(account, None):
                self._ranking.remove(entry)
            if account.waiting:
                self._entries[account] = entry = (account.tag, account.turn, account)
                self._ranking.add(entry)
        self._moved.clear()
        if self._charged:
            self._advance_clock()

    def _advance_clock(self) -> None:
        reached = self._most_served
        if self._entries:
            # Following the front alone would freeze the clock under a stream of new users,
            # and starve anyone who has been served once.
            evenly = self.clock + self._charged / self.live_weight
            reached = max(min(evenly, reached), self._ranking[0][2].served)
        self.clock = max(self.clock, reached)
        self._charged = self._most_served = 0.0

    def _drop_paid_up(self) -> None:
        # An account in debt stays, or going idle for an instant would clear the debt.
        while len(self._idle) > IDLE_ACCOUNTS_KEPT and self._idle[0][0] <= self.clock:
            account = self.accounts[heapq.heappop(self._idle)[1]]
            if not account.live and account.served > self.clock:
                heapq.heappush(self._idle, (account.served, account.name))
                continue
            self._idle_names.remove(account.name)
            if not account.live:
                del self.accounts[account.name]


class Shares:
    def __init__(self, policy: Policy) -> None:
        self.classes = Siblings()
        self._class_weights: dict[str, float] = {}
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._tenants = policy.tenants
        self._class_weights.update(policy.classes)  # a vanished class keeps its weight
        for priority in self.classes.accounts.values():
            _reweigh(priority, self.class_weight(priority.name))
            for tenant in priority.children.accounts.values():
                _reweigh(tenant, self._tenant_weight(tenant.name))

    def class_weight(self, priority: str) -> float:
        return self._class_weights.get(priority, 1)

    def find(self, flow: Flow) -> Path:
        """The flow's accounts. Those that it lacks are blank, and count only once opened."""
        priority = _find(self.classes, flow.priority, self.class_weight(flow.priority))
        tenant = _find(priority.children, flow.tenant, self._tenant_weight(flow.tenant))
        return priority, tenant, _find(tenant.children, flow.user, 1)

    def open(self, path: Path) -> None:
        for account in path:
            if not account.live:
                siblings = account.siblings
                siblings.catch_up()
                siblings.accounts[account.name] = account
                siblings.live_weight += account.weight
            account.live += 1

    def close(self, path: Path) -> None:
        for account in path:
            account.live -= 1
            if not account.live:
                account.siblings.catch_up()
                account.siblings.live_weight -= account.weight
                account.booked = 0
                account.siblings.rest(account)

    def wait(self, path: Path, size: float, turn: int) -> None:
        for account in path:
            if not account.waiting:
                account.siblings.catch_up()
                # Time in which it asked for nothing earns no credit.
                account.served = max(account.served, account.siblings.clock)
                account.turn = turn
                account.siblings.move(account)
            account.waiting += 1
            account.backlog += size

    def stop_waiting(self, path: Path, size: float) -> None:
        for account in path:
            if account.waiting == 1:
                account.siblings.catch_up()
                account.siblings.move(account)
            account.waiting -= 1
            account.backlog = account.backlog - size if account.waiting else 0

    def book(self, path: Path, seconds: float) -> None:
        for account in path:
            account.booked += seconds
            account.siblings.move(account)

    def charge(self, path: Path, seconds: float, now: float, rate_window: float) -> None:
        for account in path:
            account.siblings.charge(account, seconds)
            account.note_use(seconds, now, rate_window)

    def cap_credit(self, served: Path, seconds: float) -> None:
        """Stops an account that could not use its turns from saving them up without end."""
        for account in served:
            if ranking := account.siblings.ranking():
                front = ranking[0][2]
                excess = account.tag - front.tag - seconds / min(account.weight, front.weight)
                if excess > 0:
                    front.served += excess
                    front.siblings.move(front)

    def ranked_classes(self, typical: float) -> list[Account]:
        waiting = [entry[2] for entry in self.classes.ranking()]
        return sorted(waiting, key=lambda priority: rank(priority, typical))

    def within_share(self, priority: Account, typical: float) -> bool:
        self.classes.catch_up()
        return (priority.served - self.classes.clock) * priority.weight <= typical

    def _tenant_weight(self, tenant: str) -> float:
        return self._tenants.get(tenant, TenantPolicy()).weight


def rank(priority: Account, typical: float) -> float:
    """A class's tag after one more typical job, so that a heavier class wins a close call."""
    return priority.tag + typical / priority.weight


def ranked_users(priority: Account) -> Iterator[Account]:
    for _, _, tenant in priority.children.ranking():
        for _, _, user in tenant.children.ranking():
            yield user


def lead(ahead: Path, behind: Path) -> float:
    """By how many measured seconds one flow is ahead of another, where their paths part."""
    for one, other in zip(ahead, behind, strict=True):
        if one is not other:
            return (one.served - other.tag) * min(one.weight, other.weight)
    return 0


def _find(siblings: Siblings, name: str, weight: float) -> Account:
    return siblings.accounts.get(name) or Account(name, weight, siblings)


def _reweigh(account: Account, weight: float) -> None:
    account.siblings.catch_up()
    if account.live:
        account.siblings.live_weight += weight - account.weight
    account.weight = weight
    account.siblings.move(account)
