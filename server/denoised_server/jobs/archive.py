"""Writes jobs to the store, in an order that a crash at any moment leaves true."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from denoised.v1 import images_pb2 as pb
from denoised_server.engine.interface import Checkpoint, Finished, Pixels
from denoised_server.jobs import states, uploads
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.results import encode_results
from denoised_server.jobs.times import seconds_of, timestamp
from denoised_server.jobs.webhooks import Courier, delivery_for
from denoised_server.settings import Settings
from denoised_server.store.records import JobRecord, StoreUnavailable
from denoised_server.store.sqlite import SqliteStore

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_SWEEP_SECONDS = 10.0
_MAX_UNSAVED_RESULTS = 64
_ENCODE_AT_ONCE_PIXELS = 96 * 96  # below this, a thread costs more than the encoding

# How a job ends: with images, with an error, or cancelled.
Outcome = Finished | pb.JobError | None


class Archive:
    def __init__(
        self, store: SqliteStore, courier: Courier, settings: Callable[[], Settings]
    ) -> None:
        self._store = store
        self._courier = courier
        self._settings = settings
        self._unsaved_results = 0
        self._keeping_up = asyncio.Event()
        self._keeping_up.set()
        self._stuck: dict[str, StoreUnavailable] = {}

    @property
    def trouble(self) -> StoreUnavailable | None:
        """Why some job's end cannot be stored, for as long as that lasts."""
        return next(iter(self._stuck.values()), None)

    async def room_for_results(self) -> None:
        """Images wait in memory until they are stored, so jobs do not start while many wait."""
        await self._keeping_up.wait()

    async def insert(self, job: LiveJob, files: Mapping[str, bytes]) -> None:
        await self._store.insert(_record(job, job.view()), files)

    async def save(self, job: LiveJob) -> None:
        if await job.is_stored() and not job.ending:
            await self._store.update(_record(job, job.view()))

    async def save_if_possible(self, job: LiveJob) -> None:
        """For changes whose loss would only cost a restarted server some work."""
        with suppress(StoreUnavailable):
            await self.save(job)

    async def save_checkpoint(self, job: LiveJob, checkpoint: Checkpoint) -> None:
        with suppress(StoreUnavailable):
            async with job.files_lock:
                if not job.ending:
                    await self._store.write_log(job.id, checkpoint.index, checkpoint.data)
                    await self.save(job)

    async def read_work(self, job: LiveJob) -> tuple[Mapping[str, Pixels], tuple[bytes, ...]]:
        """The job's input images, and its log if it has run before."""
        inputs = {}
        async with job.files_lock:
            for name in uploads.input_files(job.spec):
                if data := await self._store.read_file(job.id, name):
                    inputs[name] = await asyncio.to_thread(uploads.from_file, data)
            return inputs, await self._store.read_log(job.id) if job.attempt > 1 else ()

    async def finish(self, job: LiveJob, outcome: Outcome) -> pb.Job:
        """Returns only once the end is stored, however long the store is away."""
        if not isinstance(outcome, Finished):
            return await self._store_end(job, outcome, [], {})
        self._count_unsaved(+1)
        try:
            images, files = await self._encode(job, outcome)
        except Exception:
            _log.exception("the images of %s could not be encoded", job.id)
            message = f"the image could not be written as {job.spec.output_format}"
            return await self.finish(job, pb.JobError(reason="INTERNAL", message=message))
        else:
            return await self._store_end(job, None, images, files)
        finally:
            self._count_unsaved(-1)

    async def wait_for(self, ending: asyncio.Task[pb.Job]) -> pb.Job:
        """For callers, who would rather be refused than wait for a store that is away."""
        while not (await asyncio.wait([ending], timeout=_RETRY_SECONDS))[0]:
            if trouble := self.trouble:
                raise StoreUnavailable(str(trouble))
        return ending.result()

    async def sweep(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                await self._store.delete_expired(time.time())
            await asyncio.sleep(min(_SWEEP_SECONDS, self._settings().result_ttl_seconds))

    async def _encode(
        self, job: LiveJob, finished: Finished
    ) -> tuple[list[pb.ImageInfo], dict[str, bytes]]:
        arguments = (job.spec, finished, self._settings().embed_settings)
        if sum(image.width * image.height for image in finished.images) <= _ENCODE_AT_ONCE_PIXELS:
            return encode_results(*arguments)
        return await asyncio.to_thread(encode_results, *arguments)

    async def _store_end(
        self,
        job: LiveJob,
        error: pb.JobError | None,
        images: list[pb.ImageInfo],
        files: Mapping[str, bytes],
    ) -> pb.Job:
        state = states.SUCCEEDED if images else states.FAILED if error else states.CANCELLED
        states.check_change(job.state, state)
        stored = await job.is_stored()
        async with job.files_lock:
            while True:
                ended = self._ended_view(job, state, error, images)
                delivery = delivery_for(ended, job.tenant) if job.spec.webhook_url else None
                try:
                    if stored:
                        await self._store.finish(_record(job, ended), files, delivery)
                    break
                except StoreUnavailable as trouble:
                    if not self._stuck:
                        _log.error("cannot store results (%s); retrying", trouble)
                    self._stuck[job.id] = trouble
                    await asyncio.sleep(_RETRY_SECONDS)
        self._stuck.pop(job.id, None)
        if delivery:
            self._courier.wake()
        return ended

    def _ended_view(
        self,
        job: LiveJob,
        state: pb.JobState,
        error: pb.JobError | None,
        images: list[pb.ImageInfo],
    ) -> pb.Job:
        now = time.time()
        ended = job.view(now=now)
        ended.progress.ClearField("phase")
        ended.MergeFrom(
            pb.Job(
                state=state,
                error=error,
                images=images,
                finish_time=timestamp(now),
                expire_time=timestamp(now + self._settings().result_ttl_seconds),
            )
        )
        return ended

    def _count_unsaved(self, change: int) -> None:
        self._unsaved_results += change
        if self._unsaved_results < _MAX_UNSAVED_RESULTS:
            self._keeping_up.set()
        else:
            self._keeping_up.clear()


def _record(job: LiveJob, view: pb.Job) -> JobRecord:
    key_is_free = view.state == states.CANCELLED or view.error.retryable
    return JobRecord(
        id=job.id,
        tenant=job.tenant,
        user=job.spec.user,
        state=view.state,
        attempt=job.attempt,
        crashes=job.crashes,
        idempotency_key=None if key_is_free else job.spec.idempotency_key or None,
        spec_digest=job.spec_digest,
        expire_time=seconds_of(view.expire_time) if view.HasField("expire_time") else None,
        body=view.SerializeToString(),
    )
