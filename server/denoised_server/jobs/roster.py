"""The jobs that have not ended, and how each one leaves."""

import asyncio
from collections.abc import Callable, Mapping

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs.archive import Archive, Outcome
from denoised_server.jobs.journal import Journal
from denoised_server.jobs.live import LiveJob
from denoised_server.monitoring.tracing import Tracing
from denoised_server.tasks import Tasks


class Roster:
    def __init__(
        self, archive: Archive, journal: Journal, tracing: Tracing | None, writes: Tasks
    ) -> None:
        # Told of a job whose end was refused, because another replica has taken it.
        self.on_reprieved: Callable[[LiveJob], None] = lambda job: None
        self._archive = archive
        self._journal = journal
        self._tracing = tracing
        self._writes = writes
        self._by_id: dict[str, LiveJob] = {}
        self._by_key: dict[tuple[str, str], LiveJob] = {}

    @property
    def jobs(self) -> Mapping[str, LiveJob]:
        return self._by_id

    def by_key(self, tenant: str, key: str) -> LiveJob | None:
        return self._by_key.get((tenant, key))

    def add(self, job: LiveJob) -> None:
        self._by_id[job.id] = job
        if job.spec.idempotency_key:
            self._by_key[job.tenant, job.spec.idempotency_key] = job
        if self._tracing:
            job.trace = self._tracing.for_job(job.id, job.caller_trace)

    def end(self, job: LiveJob, outcome: Outcome) -> asyncio.Future[pb.Job | None]:
        """The first outcome wins. Nobody hears of it until it is stored."""
        if job.ending is None:
            job.ending = self._writes.spawn(self._end(job, job.attempt, outcome))
        return job.ending

    def ended_elsewhere(self, job: LiveJob, ended: pb.Job) -> None:
        job.ending = asyncio.get_running_loop().create_future()
        job.ending.set_result(ended)
        self._remove(job, ended)

    async def _end(self, job: LiveJob, attempt: int, outcome: Outcome) -> pb.Job | None:
        ended, is_ours = await self._archive.finish(job, attempt, outcome)
        if ended is None:
            job.ending = None
            self.on_reprieved(job)
            return None
        self._remove(job, ended)
        if is_ours:
            self._journal.ended(job, ended)
        return ended

    def _remove(self, job: LiveJob, ended: pb.Job) -> None:
        job.state = ended.state
        del self._by_id[job.id]
        if self._by_key.get(key := (job.tenant, job.spec.idempotency_key)) is job:
            del self._by_key[key]
        job.publish(finished=ended)
