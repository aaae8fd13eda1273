"""The scheduler's pure core: events and a time go in, decisions come out."""

from dataclasses import dataclass, field, replace

from denoised_scheduler.values import (
    Calibration,
    Decision,
    DeviceId,
    Estimate,
    JobId,
    Load,
    Model,
    ModelId,
    Order,
    Policy,
    QueueFull,
    Work,
    WorkDone,
    WouldMissDeadline,
)


@dataclass(slots=True)
class _Job:
    work: Work
    passes_done: int = 0
    alone: bool = False
    device: DeviceId | None = None


@dataclass(slots=True)
class _Device:
    models: set[ModelId] = field(default_factory=set)
    failed: set[ModelId] = field(default_factory=set)
    loading: ModelId | None = None
    order: tuple[JobId, ...] = ()
    cap: int = 1 << 30


class Scheduler:
    """First come, first served, with batching."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._jobs: dict[JobId, _Job] = {}
        self._devices: dict[DeviceId, _Device] = {}
        self._models: dict[ModelId, Model] = {}
        self._pass_seconds: dict[ModelId, float] = {}

    def set_policy(self, policy: Policy, now: float) -> None:
        self._policy = policy

    def add_device(self, device: DeviceId, memory_bytes: int | None, now: float) -> None:
        self._devices[device] = _Device()

    def remove_device(self, device: DeviceId, now: float) -> list[JobId]:
        self._devices.pop(device, None)
        lost = [job for job in self._jobs.values() if job.device == device]
        for job in lost:
            job.device = None
        return [job.work.id for job in lost]

    def add_model(self, model: Model, now: float) -> None:
        self._models[model.id] = model

    def loaded(
        self, device: DeviceId, model_id: ModelId, calibration: Calibration, now: float
    ) -> None:
        self._devices[device].loading = None
        self._devices[device].models.add(model_id)
        self._pass_seconds[model_id] = calibration.pass_seconds

    def load_failed(self, device: DeviceId, model_id: ModelId, now: float) -> None:
        self._devices[device].loading = None
        self._devices[device].failed.add(model_id)

    def can_run(self, model_id: ModelId) -> bool:
        return not self._devices or any(model_id not in d.failed for d in self._devices.values())

    def loading(self) -> bool:
        return any(device.loading for device in self._devices.values())

    def replace_model(self, old: ModelId, new: ModelId, now: float) -> None:
        for job in self._unstarted(old):
            job.work = replace(job.work, shape=replace(job.work.shape, model=new))

    def remove_model(self, model_id: ModelId, now: float) -> list[JobId]:
        return [self._jobs.pop(job.work.id).work.id for job in self._unstarted(model_id)]

    def model_in_use(self, model_id: ModelId) -> bool:
        return any(job.work.shape.model == model_id for job in self._jobs.values())

    def forget_model(self, model_id: ModelId, now: float) -> None:
        self._models.pop(model_id, None)
        for device in self._devices.values():
            device.models.discard(model_id)

    def submit(
        self,
        work: Work,
        now: float,
        *,
        admitted: bool = False,
        passes_done: int = 0,
        alone: bool = False,
    ) -> None:
        if not admitted:
            limit = self._policy.max_queued
            if len(self._jobs) >= limit:
                raise QueueFull(f"the server has {limit} jobs queued", "server", limit, 1)
            estimate = self.preview(work, now)
            if work.max_latency is not None and estimate.finish_in > work.max_latency:
                run = estimate.finish_in - estimate.start_in
                message = f"would finish in about {estimate.finish_in:.0f} s"
                raise WouldMissDeadline(message, estimate.start_in, run, None)
        self._jobs[work.id] = _Job(work, passes_done, alone)

    def preview(self, work: Work, now: float) -> Estimate:
        run = work.passes * self._pass_seconds.get(work.shape.model, 0.1)
        return Estimate(len(self._jobs) + 1, run * len(self._jobs), run * (len(self._jobs) + 1))

    def estimate(self, job: JobId, now: float) -> Estimate:
        known = self._jobs[job]
        left = max(known.work.passes - known.passes_done, 1)
        run = left * self._pass_seconds.get(known.work.shape.model, 0.1)
        return Estimate(0 if known.device else 1, 0, run)

    def set_priority(self, job: JobId, priority: str, now: float) -> None:
        work = self._jobs[job].work
        self._jobs[job].work = replace(work, flow=replace(work.flow, priority=priority))

    def remove(self, job: JobId, now: float) -> None:
        self._jobs.pop(job, None)

    def run_alone(self, job: JobId, alone: bool, now: float) -> None:
        if job in self._jobs:
            self._jobs[job].alone = alone

    def record(self, done: WorkDone, now: float) -> None:
        for job in done.rows:
            if job in self._jobs and done.stage == "pass":
                self._jobs[job].passes_done += done.passes

    def out_of_memory(self, device: DeviceId, jobs: tuple[JobId, ...], now: float) -> None:
        self._devices[device].cap = max(1, len(jobs) // 2)

    def decide(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        for name, device in self._devices.items():
            absent = [m for m in self._models if m not in device.models | device.failed]
            if absent and device.loading is None:
                device.loading = absent[0]
                decisions.append(Load(name, absent[0]))
            order = self._batch(name, device)
            if order != device.order:
                device.order = order
                decisions.append(Order(name, order))
        return decisions

    def next_wake(self, now: float) -> float | None:
        return None

    def _batch(self, name: DeviceId, device: _Device) -> tuple[JobId, ...]:
        batch: list[_Job] = []
        room = min(self._policy.max_batch_size, device.cap)
        for job in sorted(self._jobs.values(), key=lambda job: job.device != name):
            model = job.work.shape.model
            if job.device not in (None, name) or model not in device.models:
                continue
            if batch and (job.alone or job.work.shape != batch[0].work.shape):
                continue
            if batch and job.work.images > room:
                break
            batch.append(job)
            job.device = name
            room -= job.work.images
            if job.alone or self._models[model].exclusive:
                break
        return tuple(job.work.id for job in batch)

    def _unstarted(self, model_id: ModelId) -> list[_Job]:
        jobs = self._jobs.values()
        return [job for job in jobs if job.work.shape.model == model_id and job.device is None]
