"""What a store holds. It knows a job's body only as bytes."""

from dataclasses import dataclass, field


class StoreUnavailable(Exception):
    """A read or write failed, and changed nothing. It may work later."""


@dataclass(frozen=True, slots=True)
class JobRecord:
    id: str  # sorts by creation time
    tenant: str
    user: str
    state: int  # a denoised.v1.JobState
    attempt: int
    crashes: int
    idempotency_key: str | None
    spec_digest: bytes
    expire_time: float | None  # set when the job ends
    body: bytes = field(repr=False)  # a denoised.v1.Job


@dataclass(frozen=True, slots=True)
class JobQuery:
    tenant: str | None  # None: every tenant
    user: str | None
    states: tuple[int, ...]
    before_id: str | None
    limit: int


@dataclass(frozen=True, slots=True)
class Delivery:
    """A webhook that has not been accepted yet. A job has at most one."""

    job_id: str
    tenant: str
    url: str
    body: str = field(repr=False)
    failures: int = 0
    due_time: float = 0
