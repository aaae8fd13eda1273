"""The jobs that have not ended, and how each one leaves."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs import states
from denoised_server.jobs.archive import Archive, Outcome
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.times import seconds_of
from denoised_server.settings import Settings
from denoised_server.tasks import Tasks

_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, archive: Archive, writes: Tasks, settings: Callable[[], Settings]) -> None:
        self._archive = archive
        self._writes = writes
        self._settings = settings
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

    def end(self, job: LiveJob, outcome: Outcome) -> asyncio.Task[pb.Job]:
        """The first outcome wins. Nobody hears of it until it is stored."""
        if job.ending is None:
            job.ending = self._writes.spawn(self._end(job, outcome))
        return job.ending

    async def _end(self, job: LiveJob, outcome: Outcome) -> pb.Job:
        ended = await self._archive.finish(job, outcome)
        job.move(ended.state)
        del self._by_id[job.id]
        self._by_key.pop((job.tenant, job.spec.idempotency_key), None)
        job.publish(finished=ended)
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", self._summary(job, ended))
        return ended

    def _summary(self, job: LiveJob, ended: pb.Job) -> str:
        wall = seconds_of(ended.finish_time) - seconds_of(ended.create_time)
        parts = [
            f"{job.id} {states.name_of(ended.state)}",
            f"tenant={job.tenant!r} class={job.spec.priority} model={job.spec.model}",
            f"seconds={wall:.3f} queued={seconds_of(ended.timings.queued):.3f}",
        ]
        if ended.error.reason:
            parts.append(f"reason={ended.error.reason} message={ended.error.message!r}")
        if self._settings().log_prompts:
            parts.append(f"prompt={job.spec.prompt!r}")
        return " ".join(parts)
