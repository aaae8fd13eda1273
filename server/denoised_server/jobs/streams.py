"""One open Generate or WatchJob call."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs import states
from denoised_server.jobs.callers import Caller
from denoised_server.jobs.dispatcher import Dispatcher
from denoised_server.jobs.live import LiveJob, as_message
from denoised_server.jobs.refusals import Reason, Refusal
from denoised_server.jobs.results import read_chunks
from denoised_server.jobs.ticker import quiet_seconds
from denoised_server.jobs.watcher import Watcher
from denoised_server.store.interface import Store


class Stream:
    """It hears the job from the moment that it is made, and must be closed."""

    def __init__(
        self, job: LiveJob | pb.Job, store: Store, dispatcher: Dispatcher, *, attached: bool
    ) -> None:
        self.job_id = job.id
        self._store = store
        self._dispatcher = dispatcher
        self._attached = attached
        self._watcher = Watcher()
        self._live = job if isinstance(job, LiveJob) else None
        if isinstance(job, LiveJob):
            estimate = dispatcher.estimate(job)
            self._watcher.put(job.event(snapshot=job.view(estimate)))
            if estimate and job.state != states.RUNNING:
                self._watcher.put(job.event(waiting=as_message(estimate)))
                job.quiet_seconds = quiet_seconds(estimate)
            job.watchers.append(self._watcher)
            job.callers += attached
        else:
            self._watcher.put(pb.JobEvent(job_id=job.id, state=job.state, snapshot=job))
            self._watcher.put(pb.JobEvent(job_id=job.id, state=job.state, finished=job))

    async def events(self, *, images: bool = True) -> AsyncIterator[pb.JobEvent]:
        if self._live:
            await self._live.require_stored()
        while not (event := await self._watcher.get()).HasField("finished"):
            yield event
        at_hand = self._live.small_results if self._live else {}
        for index in range(len(event.finished.images) if images else 0):
            async for chunk in read_chunks(self._store, event.finished, index, at_hand):
                yield pb.JobEvent(job_id=event.job_id, state=event.state, image=chunk)
        yield event

    def cancel(self) -> None:
        if self._live:
            self._dispatcher.end(self._live, None)

    def reject(self, refusal: Refusal) -> None:
        if self._live:
            retryable = refusal.retry_after is not None
            error = pb.JobError(reason=refusal.reason, message=str(refusal), retryable=retryable)
            self._watcher.put(self._live.event(rejected=error))

    def close(self) -> None:
        if job := self._live:
            job.watchers.remove(self._watcher)
            job.callers -= self._attached
            if self._attached and not (job.callers or job.spec.detach or job.held_elsewhere):
                self.cancel()


class StreamCounter:
    def __init__(self) -> None:
        self._total = 0
        self._by_tenant: Counter[str] = Counter()

    @contextmanager
    def hold(self, caller: Caller, server_limit: int) -> Iterator[None]:
        if self._total >= server_limit:
            raise _too_many("the server", server_limit)
        if caller.max_streams and self._by_tenant[caller.tenant] >= caller.max_streams:
            raise _too_many("this API key", caller.max_streams)
        self._total += 1
        self._by_tenant[caller.tenant] += 1
        try:
            yield
        finally:
            self._total -= 1
            self._by_tenant[caller.tenant] -= 1


def _too_many(holder: str, limit: int) -> Refusal:
    return Refusal(
        Reason.QUEUE_FULL,
        f"{holder} has {limit} open streams, which is its limit (max_streams); "
        "submit the job and poll instead",
        retry_after=1,
        facts={"scope": "streams", "limit": limit},
    )
