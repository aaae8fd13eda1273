"""Carries the scheduler's orders to the executors, and their reports back to the jobs."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal

from denoised.v1 import images_pb2 as pb
from denoised_scheduler.values import Decision, Estimate, Missed, Order, WorkDone
from denoised_server.engine import interface as engine
from denoised_server.executors import messages as m
from denoised_server.jobs import plans, states
from denoised_server.jobs.archive import Archive, Outcome
from denoised_server.jobs.catalog import Catalog
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.outputs import encode_preview
from denoised_server.jobs.pool import Pool
from denoised_server.jobs.roster import Roster
from denoised_server.jobs.times import duration, seconds_of
from denoised_server.store.records import StoreUnavailable
from denoised_server.tasks import Tasks

MAX_CRASHES = 3

_STAGES: dict[engine.Stage, Literal["encode", "replay", "pass", "decode"]] = {
    engine.Stage.ENCODE: "encode",
    engine.Stage.REPLAY: "replay",
    engine.Stage.PASS: "pass",
    engine.Stage.DECODE: "decode",
}


@dataclass(slots=True)
class _Slot:
    """A job that the scheduler knows."""

    job: LiveJob
    model_key: str
    queued_at: float
    device: str | None = None


def as_message(estimate: Estimate) -> pb.Estimate:
    return pb.Estimate(
        position=estimate.position,
        start_in=duration(estimate.start_in),
        finish_in=duration(estimate.finish_in),
    )


def crashed_too_often() -> pb.JobError:
    message = f"its executor died {MAX_CRASHES} times in a row with no progress on this job"
    return pb.JobError(reason="EXECUTOR_CRASHED", message=message)


def model_gone(name: str) -> pb.JobError:
    message = f"model {name} was unloaded before this job could run"
    return pb.JobError(reason="MODEL_UNAVAILABLE", message=message, retryable=True)


class Dispatcher:
    def __init__(
        self, pool: Pool, catalog: Catalog, roster: Roster, archive: Archive, writes: Tasks
    ) -> None:
        self._pool = pool
        self._shell = pool.shell
        self._catalog = catalog
        self._roster = roster
        self._archive = archive
        self._writes = writes
        self._launches = Tasks()
        self._slots: dict[str, _Slot] = {}
        self._orders: dict[str, tuple[str, ...]] = {}
        pool.decision_listeners.append(self._apply)
        pool.event_listeners.append(self._receive)
        catalog.on_unloaded = self._fail_unloaded
        catalog.on_replaced = self._follow_model

    def enqueue(self, job: LiveJob, *, admitted: bool = False) -> None:
        """Raises the scheduler's refusals, unless the job was admitted before."""
        model = self._catalog.find(job.spec.model)
        age = time.time() - seconds_of(job.create_time) if admitted else 0
        self._shell.change().submit(
            plans.work_for(job.id, job.tenant, job.spec, model, age),
            self._shell.now(),
            admitted=admitted,
            passes_done=plans.passes_in(job.spec, job.step),
            alone=job.crashes > 0,
        )
        self._slots[job.id] = _Slot(job, model.key, self._shell.now())

    def end(self, job: LiveJob, outcome: Outcome) -> asyncio.Task[pb.Job]:
        if slot := self._slots.pop(job.id, None):
            self._shell.change().remove(job.id, self._shell.now())
            if slot.device and not isinstance(outcome, engine.Finished):
                self._pool.send(slot.device, m.Drop(job.id))
            self._catalog.free_retired()
        return self._roster.end(job, outcome)

    def estimate(self, job: LiveJob) -> pb.Estimate | None:
        if job.id in self._slots:
            return as_message(self._pool.scheduler.estimate(job.id, self._shell.now()))
        # Either its end is being stored, or the server is still starting.
        return pb.Estimate() if job.ending else None

    def waits_for_model(self, job: LiveJob) -> bool:
        slot = self._slots.get(job.id)
        if slot is None:
            return not job.ending
        return not slot.device and self._catalog.is_loading(slot.model_key)

    def set_priority(self, job: LiveJob, priority: str) -> None:
        if job.id in self._slots:
            self._shell.change().set_priority(job.id, priority, self._shell.now())
        job.spec.priority = priority

    def set_preview_every(self, job: LiveJob, steps: int) -> None:
        job.spec.preview_every = steps
        if (slot := self._slots.get(job.id)) and slot.device:
            self._pool.send(slot.device, m.SetPreviews(job.id, steps))

    def _apply(self, decision: Decision) -> None:
        match decision:
            case Order():
                self._post(decision)
            case Missed(job_id, message):
                error = pb.JobError(reason="DEADLINE_MISSED", message=message, retryable=True)
                self.end(self._slots[job_id].job, error)

    def _post(self, order: Order) -> None:
        self._pool.send(order.device, m.Step(order.jobs))
        before = self._orders.get(order.device, ())
        self._orders[order.device] = order.jobs
        for job_id in before:
            if job_id not in order.jobs and (slot := self._slots.get(job_id)):
                self._move(slot.job, states.PAUSED)
        for job_id in order.jobs:
            slot = self._slots[job_id]
            if slot.device is None:
                self._bind(slot, order.device)
            elif slot.job.state == states.PAUSED:
                self._move(slot.job, states.RUNNING)

    def _bind(self, slot: _Slot, device: str) -> None:
        job, key = slot.job, slot.model_key
        slot.device = device
        job.attempt += 1
        job.stopwatch.blame_loading(self._catalog.loading_seconds(device, key, slot.queued_at))
        self._move(job, states.RUNNING)
        self._launches.spawn(self._launch(slot, device, key, job.attempt))

    async def _launch(self, slot: _Slot, device: str, model_key: str, attempt: int) -> None:
        job = slot.job
        if not await job.is_stored():
            return
        if job.storing is None:
            # It has seen one restart. If it is what brings the server down, that must be counted.
            await self._archive.save_if_possible(job)
        await self._archive.room_for_results()
        try:
            inputs, log = await self._archive.read_work(job)
            task = plans.task_for(job.id, job.spec, model_key, inputs, log)
        except (StoreUnavailable, KeyError, OSError):
            message = "its input images could not be read back from the server's disk"
            self.end(job, pb.JobError(reason="INTERNAL", message=message, retryable=True))
        else:
            if not job.ending and slot.device == device and job.attempt == attempt:
                self._pool.send(device, m.Start(task))

    def _move(self, job: LiveJob, state: pb.JobState) -> None:
        job.move(state)
        self._writes.spawn(self._archive.save_if_possible(job))
        if job.watchers and state == states.RUNNING:
            job.publish(progress=job.progress(self.estimate(job)))
        elif job.watchers:
            job.publish(waiting=self.estimate(job))

    def _receive(self, device: str, event: m.Event) -> None:
        if isinstance(event, m.Reports):
            for report in event.reports:
                self._hear(device, report)
        elif isinstance(event, m.Ended):
            self._requeue(device)

    def _hear(self, device: str, report: engine.Report) -> None:
        if isinstance(report, engine.Worked):
            self._charge(device, report)
        elif isinstance(report, engine.RanOutOfMemory):
            if report.stage is engine.Stage.PASS:
                self._shell.change().out_of_memory(device, report.jobs, self._shell.now())
        elif slot := self._slots.get(report.job):
            self._hear_of(slot.job, report)

    def _hear_of(self, job: LiveJob, report: engine.Report) -> None:
        match report:
            case engine.Stepped(_, step, total_steps):
                if step > job.step:
                    job.crashes = 0
                if job.advance(step, total_steps) and job.watchers:
                    job.publish(progress=job.progress(self.estimate(job)))
            case engine.Previewed(_, step, images) if job.watchers and step >= job.step:
                for index, pixels in enumerate(images):
                    data = encode_preview(pixels)
                    job.publish(
                        preview=pb.Preview(
                            step=step, image_index=index, mime_type="image/jpeg", data=data
                        )
                    )
            case engine.Warned(_, message):
                job.warn(message)
            case engine.Checkpoint():
                self._writes.spawn(self._archive.save_checkpoint(job, report))
            case engine.Finished():
                self.end(job, report)
            case engine.Failed(_, reason, message):
                retryable = reason == "MODEL_UNAVAILABLE"
                self.end(job, pb.JobError(reason=reason, message=message, retryable=retryable))

    def _charge(self, device: str, worked: engine.Worked) -> None:
        done = WorkDone(device, _STAGES[worked.stage], worked.rows, worked.seconds, worked.passes)
        self._shell.change().record(done, self._shell.now())
        seconds_per_row = worked.seconds / max(1, sum(worked.rows.values()))
        jobs = [self._slots[job_id].job for job_id in worked.rows if job_id in self._slots]
        is_pass = worked.stage is engine.Stage.PASS
        batch_size = sum(job.spec.image_count for job in jobs) if is_pass else None
        for job in jobs:
            job.stopwatch.charge(worked.rows[job.id] * seconds_per_row, batch_size)

    def _requeue(self, device: str) -> None:
        self._orders.pop(device, None)
        suspects = [] if self._pool.stopping else self._pool.devices[device].supervisor.stepping
        for slot in [slot for slot in self._slots.values() if slot.device == device]:
            job = slot.job
            slot.device, slot.queued_at = None, self._shell.now()
            if job.id in suspects:
                job.crashes += 1
                self._shell.change().run_alone(job.id, True, self._shell.now())
            if job.crashes >= MAX_CRASHES:
                self.end(job, crashed_too_often())
            else:
                self._move(job, states.QUEUED)

    def _fail_unloaded(self, job_ids: list[str], name: str) -> None:
        for job_id in job_ids:
            self.end(self._slots[job_id].job, model_gone(name))

    def _follow_model(self, old_key: str, new_key: str) -> None:
        for slot in self._slots.values():
            if slot.model_key == old_key and slot.device is None:
                slot.model_key = new_key

    async def stop(self) -> None:
        """Once the executors have been stopped: put back whatever a slow one still holds."""
        await self._launches.cancel()
        for device in self._pool.devices:
            self._requeue(device)
