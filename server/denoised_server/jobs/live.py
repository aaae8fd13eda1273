"""A job that has not ended, and who is watching it."""

import asyncio
import secrets
import time
from typing import Any

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs import states
from denoised_server.jobs.stopwatch import Lap, Stopwatch
from denoised_server.jobs.times import seconds_of
from denoised_server.jobs.watcher import Watcher
from denoised_server.store.records import JobRecord, StoreUnavailable

_LAP_OF_PHASE: dict[pb.Phase, Lap] = {
    pb.PHASE_ENCODING: "encoding",
    pb.PHASE_DENOISING: "denoising",
    pb.PHASE_DECODING: "decoding",
}


def new_job_id() -> str:
    """Ids sort by creation time, which is how jobs are listed and requeued."""
    return f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


class LiveJob:
    def __init__(self, view: pb.Job, tenant: str, spec_digest: bytes) -> None:
        self.id = view.id
        self.tenant = tenant
        self.spec = view.spec
        self.spec_digest = spec_digest
        self.create_time = view.create_time
        self.warnings = list(view.warnings)
        self.state = states.QUEUED
        self.phase = pb.PHASE_UNSPECIFIED
        self.step = view.progress.step
        self.total_steps = view.progress.total_steps
        self.stopwatch = Stopwatch(view.timings, self.step, seconds_of(view.create_time))
        self.attempt = 0  # how many times an executor has been given it
        self.crashes = 0  # in a row, with no progress between them
        self.callers = 0  # open Generate calls
        self.watchers: list[Watcher] = []
        self.last_event_time = time.monotonic()
        # Its first commit, which gives what went wrong. None for a job that came from the store.
        self.storing: asyncio.Task[StoreUnavailable | None] | None = None
        # Set by whoever ends it first. Gives the ended job, once that is stored.
        self.ending: asyncio.Task[pb.Job] | None = None
        self.files_lock = asyncio.Lock()

    @classmethod
    def from_record(cls, record: JobRecord) -> "LiveJob":
        job = cls(pb.Job.FromString(record.body), record.tenant, record.spec_digest)
        job.attempt = record.attempt
        job.crashes = record.crashes
        return job

    async def is_stored(self) -> bool:
        return self.storing is None or await asyncio.shield(self.storing) is None

    async def require_stored(self) -> None:
        if self.storing and (trouble := await asyncio.shield(self.storing)):
            raise StoreUnavailable(str(trouble))

    def move(self, state: pb.JobState) -> None:
        states.check_change(self.state, state)
        self.state = state
        if state == states.QUEUED:
            self.phase = pb.PHASE_UNSPECIFIED
        elif self.phase == pb.PHASE_UNSPECIFIED:
            self.phase = pb.PHASE_ENCODING
        self._switch_lap()

    def advance(self, step: int, total_steps: int) -> bool:
        """Whether that is news: it is not while work is being redone."""
        before = (self.step, self.phase)
        self.step = max(self.step, step)
        self.total_steps = total_steps
        self.phase = pb.PHASE_DECODING if step >= total_steps else pb.PHASE_DENOISING
        self._switch_lap()
        return before != (self.step, self.phase)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def progress(self, estimate: pb.Estimate | None) -> pb.Progress:
        return pb.Progress(
            step=self.step,
            total_steps=self.total_steps,
            phase=self.phase,
            finish_in=estimate.finish_in if estimate else None,
        )

    def view(self, estimate: pb.Estimate | None = None, now: float | None = None) -> pb.Job:
        return pb.Job(
            id=self.id,
            state=self.state,
            spec=self.spec,
            estimate=estimate,
            progress=self.progress(estimate),
            warnings=self.warnings,
            timings=self.stopwatch.read(now or time.time()),
            create_time=self.create_time,
        )

    def event(self, **content: Any) -> pb.JobEvent:
        return pb.JobEvent(job_id=self.id, state=self.state, **content)

    def publish(self, **content: Any) -> None:
        event = self.event(**content)
        self.last_event_time = time.monotonic()
        for watcher in self.watchers:
            watcher.put(event)

    def _switch_lap(self) -> None:
        paused = self.state == states.PAUSED
        self.stopwatch.switch("paused" if paused else _LAP_OF_PHASE.get(self.phase, "queued"))
