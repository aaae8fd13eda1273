"""What the scheduler knows of a device."""

from dataclasses import dataclass, field

from denoised_scheduler.job import Job
from denoised_scheduler.values import DeviceId, JobId, ModelId, Note


@dataclass(slots=True)
class Resident:
    loaded_at: float
    used_at: float


@dataclass(slots=True, eq=False)
class Device:
    id: DeviceId
    memory_bytes: int | None
    replica: str
    foreign: bool = False
    silent: bool = False  # it is foreign, and did not take the jobs that were left for it

    batch: list[Job] = field(default_factory=list)
    paused: list[Job] = field(default_factory=list)
    order: tuple[JobId, ...] | None = ()  # as last sent; None if that no longer holds
    piece_began: float = 0
    notes: list[Note] = field(default_factory=list)  # since the last decision
    obstacle: Note = ()  # what last kept a job out of the batch

    models: dict[ModelId, Resident] = field(default_factory=dict)
    failed: set[ModelId] = field(default_factory=set)
    loading: ModelId | None = None
    awaited: ModelId | None = None  # to be loaded once the leaving models have no jobs here
    leaving: tuple[ModelId, ...] = ()

    def may_run(self, job: Job) -> bool:
        if job.device is not None:
            return job.device == self.id
        return self.takes(job.work.shape.model)

    def takes(self, model: ModelId) -> bool:
        return model in self.models and model not in self.leaving

    def use(self, model: ModelId, now: float) -> None:
        if not self.foreign:
            self.models[model].used_at = now

    def models_in_use(self) -> set[ModelId]:
        return {job.work.shape.model for job in self.batch + self.paused}
