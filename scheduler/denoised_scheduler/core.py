"""The scheduler's pure core: events and a time go in, decisions come out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from denoised_scheduler.deadlines import check_deadline, next_check, remove_hopeless
from denoised_scheduler.device import Device
from denoised_scheduler.dispatch import Dispatch
from denoised_scheduler.forecast import Forecast
from denoised_scheduler.job import Job
from denoised_scheduler.limits import Refusal
from denoised_scheduler.peers import Peers
from denoised_scheduler.pool import Pool
from denoised_scheduler.residency import Residency
from denoised_scheduler.values import (
    Calibration,
    Decision,
    DeviceId,
    Estimate,
    JobId,
    Model,
    ModelId,
    Order,
    Policy,
    QueueFull,
    Usage,
    Work,
    WorkDone,
)


class Scheduler:
    """Call `decide` soon after any event, and at `next_wake`."""

    def __init__(self, policy: Policy, replica: str = "") -> None:
        """In a cluster, `replica` is the name by which the others know this one."""
        self._pool = Pool(policy, replica)
        self._peers = Peers(self._pool)
        self._forecast = Forecast(self._pool)
        self._dispatch = Dispatch(self._pool, self._forecast)
        self._residency = Residency(self._pool)
        self._review_at = -math.inf
        self._wake: float | None = None

    def set_policy(self, policy: Policy, now: float) -> None:
        self._pool.bill(now)
        self._pool.policy = policy
        self._pool.shares.set_policy(policy)
        self._changed()

    def add_device(self, device: DeviceId, memory_bytes: int | None, now: float) -> None:
        """The memory is its budget for weights. It holds no models yet."""
        self.remove_device(device, now)
        pool = self._pool
        pool.devices[device] = pool.local[device] = Device(device, memory_bytes, pool.replica)
        self._changed()

    def remove_device(self, device: DeviceId, now: float) -> list[JobId]:
        """Returns its started jobs, which are queued again in their old places."""
        known = self._pool.devices.get(device)
        if known is None:
            return []
        jobs = known.batch + known.paused
        for job in jobs:
            self._pool.unbind(job, now)
        del self._pool.devices[device]
        self._pool.local.pop(device, None)
        self._pool.costs.tell(device, ())
        self._peers.forget(known)
        self._changed()
        return [job.work.id for job in jobs]

    def describe_device(self, device: DeviceId) -> list[Calibration]:
        """A local device's models and costs, for other replicas' `set_foreign_device`."""
        pool, known = self._pool, self._pool.local[device]
        return [
            calibration
            for model in filter(known.takes, known.models)
            for calibration in pool.costs.describe(
                device,
                model,
                1 if self._residency.is_exclusive(model) else pool.policy.max_batch_size,
            )
        ]

    def set_foreign_device(
        self, device: DeviceId, replica: str, costs: Sequence[Calibration], now: float
    ) -> None:
        """Adds or updates a device that is counted but never ordered. It runs the models named."""
        self._peers.describe(device, replica, costs)
        self._changed()

    def set_foreign_jobs(
        self, device: DeviceId, running: Iterable[JobId], paused: Iterable[JobId], now: float
    ) -> None:
        """Takes these jobs from wherever they are, and requeues the device's others."""
        self._peers.state(device, running, paused, now)
        self._changed()

    def requeue(self, job: JobId, now: float) -> None:
        """Takes a job off its device, and gives it its old place in the queue."""
        known = self._pool.jobs.get(job)
        if known and known.device is not None:
            self._peers.requeue(known, now)
            self._changed()

    def take_usage(self, now: float) -> Usage:
        """The local devices' work since the last call, for other replicas' `record_usage`."""
        return self._peers.take_usage(now)

    def record_usage(self, usage: Usage, now: float) -> None:
        self._peers.record_usage(usage, now)
        self._changed()

    def add_model(self, model: Model, now: float) -> None:
        self._residency.add(model)
        for job in self._unstarted(model.id):
            job.exclusive = model.exclusive
        self._changed()

    def loaded(
        self, device: DeviceId, model_id: ModelId, calibration: Calibration, now: float
    ) -> None:
        if known := self._pool.local.get(device):
            self._residency.finish_load(known, model_id, now, failed=False)
            if model_id in known.models:
                self._pool.costs.calibrate(device, model_id, calibration)
            self._changed()

    def load_failed(self, device: DeviceId, model_id: ModelId, now: float) -> None:
        if known := self._pool.local.get(device):
            self._residency.finish_load(known, model_id, now, failed=True)
            self._changed()

    def can_run(self, model_id: ModelId) -> bool:
        """False once every device has failed it, or lacks room for it beside pinned models."""
        return self._residency.can_run(model_id)

    def loading(self) -> bool:
        return any(device.loading is not None for device in self._pool.devices.values())

    def replace_model(self, old: ModelId, new: ModelId, now: float) -> None:
        for job in self._unstarted(old):
            job.exclusive = self._residency.is_exclusive(new)
            self._pool.repoint(job, new, now)
        self._changed()

    def remove_model(self, model_id: ModelId, now: float) -> list[JobId]:
        """Removes and returns its unstarted jobs. Started ones go on."""
        self._residency.retire(model_id)
        jobs = self._unstarted(model_id)
        for job in jobs:
            self._pool.remove(job, now)
        self._changed()
        return [job.work.id for job in jobs]

    def model_in_use(self, model_id: ModelId) -> bool:
        return self._pool.in_use(model_id)

    def forget_model(self, model_id: ModelId, now: float) -> None:
        """Frees its room, as soon as it is not in use."""
        self._residency.forget(model_id)
        self._changed()

    def submit(
        self,
        work: Work,
        now: float,
        *,
        admitted: bool = False,
        passes_done: int = 0,
        alone: bool = False,
    ) -> None:
        """Raises QueueFull or WouldMissDeadline, unless it was admitted before a restart."""
        pool = self._pool
        if work.id in pool.jobs:
            raise ValueError(f"job {work.id} is already scheduled; remove it first")
        job = self._draft(work, now)
        job.passes_done, job.alone = passes_done, alone
        if not admitted:
            self._raise_if_full(pool.limits.refusal(work, pool.policy))
            if work.max_latency is not None:
                estimate = self._forecast.estimate(job, now)
                heavier = self._forecast.taken_by_heavier(job, now)
                check_deadline(estimate, work.max_latency, job.size, heavier)
        pool.add(job, now)
        self._forecast.queue_changed()
        self._review_at = -math.inf

    def preview(self, work: Work, now: float) -> Estimate:
        return self._forecast.estimate(self._draft(replace(work, id=""), now), now)

    def estimate(self, job: JobId, now: float) -> Estimate:
        return self._forecast.estimate(self._pool.jobs[job], now)

    def model_of(self, job: JobId) -> ModelId:
        return self._pool.jobs[job].work.shape.model

    def backlog_seconds(self, now: float) -> float:
        """The device time that queued and paused jobs will take, in batches where those pay."""
        return self._forecast.backlog(now)

    def set_priority(self, job: JobId, priority: str, now: float) -> None:
        """Raises QueueFull if a queued job would take room that is kept for its old class."""
        pool = self._pool
        known = pool.jobs.get(job)
        if known is None or known.work.flow.priority == priority:
            return
        work = replace(known.work, flow=replace(known.work.flow, priority=priority))
        gain = pool.shares.class_weight(priority) - known.weight
        if gain < 0 and not known.started:
            pool.limits.release(known.work)
            refusal = pool.limits.refusal(work, pool.policy, moving=True)
            pool.limits.hold(known.work)
            self._raise_if_full(refusal)
        pool.rewrite(known, work, now)
        if gain > 0 and known.running and known.device in pool.local:
            device = pool.home(known)
            if len(device.batch) > 1 and pool.may_pause([known], device):
                device.notes.append((job, "is paused: its class has changed"))
                pool.pause(known, device, now)  # to challenge its batch-mates as a newcomer would
        self._changed()

    def remove(self, job: JobId, now: float) -> None:
        if known := self._pool.jobs.get(job):
            if known.running and known.device not in self._pool.local:
                self._peers.advance(known, now)
            self._forecast.forget(known)
            self._pool.remove(known, now)
            self._review_at = -math.inf

    def run_alone(self, job: JobId, alone: bool, now: float) -> None:
        known = self._pool.jobs.get(job)
        if known and known.alone != alone:
            known.alone = alone
            self._changed()

    def record(self, done: WorkDone, now: float) -> None:
        """For local devices."""
        pool = self._pool
        job = pool.record(done)
        if device := pool.devices.get(done.device):
            device.piece_began = now
        if job is None or not pool.costs.calibrated(job.work.shape.model):
            return
        rows = sum(done.rows.values()) or 1
        for curve in pool.learners(job.kind, done.device):
            if done.stage == "encode":
                curve.encode.add(done.seconds / len(done.rows))
            elif done.stage == "decode":
                curve.decode.add(done.seconds / rows * job.work.rows / job.work.images)
            elif done.stage == "pass" and curve.add_pass(rows, done.seconds / (done.passes or 1)):
                self._review_at = -math.inf

    def out_of_memory(self, device: DeviceId, jobs: Iterable[JobId], now: float) -> None:
        """From now on, batches of that shape on that device are at most half as big."""
        batch = [self._pool.jobs[job] for job in jobs if job in self._pool.jobs]
        if batch:
            rows = sum(job.work.rows for job in batch)
            curve, _ = self._pool.learners(batch[0].kind, device)
            curve.memory_rows = min(curve.memory_rows, rows // 2)
            self._changed()

    def decide(self, now: float) -> list[Decision]:
        if now < self._review_at:
            return []
        pool = self._pool
        pool.bill(now)
        decisions: list[Decision] = list(remove_hopeless(pool, now))
        self._forecast.reset()
        self._residency.tidy()
        self._peers.give_up_on_silent(now)
        self._dispatch.run(now)
        loads = self._residency.loads(now)
        grace_ends = self._peers.take_back_plans(now)
        for device in pool.local.values():
            order = tuple(job.work.id for job in device.batch)
            if device.order is None or (order != device.order and set(order) != set(device.order)):
                device.order = order
                last = device.obstacle if pool.queue.count else ("nothing else is waiting",)
                decisions.append(Order(device.id, order, (*device.notes, last)))
        for device in pool.devices.values():
            device.notes.clear()
        decisions += loads
        self._forecast.reset()
        self._forecast.reviewed = next(pool.ticks)
        self._plan_review(now, grace_ends)
        return decisions

    def next_wake(self, now: float) -> float | None:
        return self._wake

    def _plan_review(self, now: float, grace_ends: float) -> None:
        """Time alone shifts shares slowly, so most passes need no second look."""
        pool = self._pool
        head = pool.queue.head(pool.typical)
        interval = min(pool.typical, head.size if head else math.inf) / 2
        wake = min(next_check(pool), grace_ends)
        self._wake = wake if wake < math.inf else None
        self._review_at = min(now + interval, wake)

    def _changed(self) -> None:
        self._review_at = -math.inf
        self._forecast.reset()

    def _draft(self, work: Work, now: float) -> Job:
        self._pool.bill(now)
        job = self._pool.draft(work)
        job.exclusive = self._residency.is_exclusive(work.shape.model)
        if work.max_latency is not None:
            job.deadline = now + work.max_latency
        return job

    def _unstarted(self, model: ModelId) -> list[Job]:
        return [job for job in self._pool.queue.by_model.get(model, ()) if not job.started]

    def _raise_if_full(self, refusal: Refusal | None) -> None:
        if refusal is not None:
            # A place comes free whenever a job starts.
            retry_after = self._pool.typical / max(len(self._pool.devices), 1)
            raise QueueFull(refusal.message, refusal.scope, refusal.limit, retry_after)
