"""Which models are on which devices."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from denoised_scheduler.device import Device, Resident
from denoised_scheduler.job import Job
from denoised_scheduler.pool import Pool
from denoised_scheduler.shares import lead
from denoised_scheduler.values import Load, Model, ModelId

log = logging.getLogger(__name__)

TENURE = 8  # a model with queued jobs stays this many load times, which bounds time lost to loads
WORTH_A_COPY = 2  # load times of queued work for each warm device


class Residency:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._models: dict[ModelId, Model] = {}
        self._retired: set[ModelId] = set()  # loaded only for jobs that need them
        self._forgotten: set[ModelId] = set()  # dropped once they have no jobs

    def add(self, model: Model) -> None:
        self._models[model.id] = model
        self._retired.discard(model.id)
        self._forgotten.discard(model.id)

    def retire(self, model: ModelId) -> None:
        if model in self._models:
            self._models[model] = replace(self._models[model], pinned=False)
            self._retired.add(model)

    def forget(self, model: ModelId) -> None:
        self.retire(model)
        self._forgotten.add(model)
        self._drop_forgotten()

    def is_exclusive(self, model: ModelId) -> bool:
        return model in self._models and self._models[model].exclusive

    def can_run(self, model: ModelId) -> bool:
        devices = self._pool.local.values()
        return model in self._models and (
            not devices or any(self._can_hold(device, model) for device in devices)
        )

    def finish_load(self, device: Device, model: ModelId, now: float, *, failed: bool) -> None:
        if device.loading == model:
            device.loading = None
        if failed:
            device.failed.add(model)
        elif model in self._models:
            device.models[model] = Resident(now, now)

    def tidy(self) -> None:
        """Stops making room for models that nobody needs any more."""
        self._drop_forgotten()
        for device in self._pool.local.values():
            model = device.awaited
            if model is not None and not (
                model in self._models
                and self._can_hold(device, model)
                and (model in self._pool.queue.by_model or self._is_required(model))
            ):
                device.awaited, device.leaving = None, ()

    def loads(self, now: float) -> list[Load]:
        for model in self._models:
            if self._is_required(model):
                self._place_required(model, now)
        self._place_for_queue(now)
        for device in self._undecided():
            self._fill_spare_room(device)
        ready = [
            (device, device.awaited)
            for device in self._pool.local.values()
            if device.awaited is not None and device.models_in_use().isdisjoint(device.leaving)
        ]
        return [_begin_load(device, model) for device, model in ready]

    def _is_required(self, model: ModelId) -> bool:
        untried = model not in self._retired and not self._pool.costs.calibrated(model)
        return untried or self._models[model].pinned

    def _place_required(self, model: ModelId, now: float) -> None:
        if self._models[model].pinned:
            for device in self._undecided():
                self._place(model, [device], now, forced=True)
        elif not self._is_coming(model):
            # A device that is busy loading may have room to spare afterwards.
            roomy = any(self._fits(device, model) for device in self._pool.local.values())
            if not roomy:
                self._place(model, self._undecided(), now, forced=True)

    def _place_for_queue(self, now: float) -> None:
        pool = self._pool
        devices = pool.local.values()
        served = (model for model in pool.queue.by_model if model in self._models)
        if all(model in device.models for model in served for device in devices):
            return
        head = next(self._placeable(pool.queue.front(pool.typical)), None)
        if head is not None:
            model = head.work.shape.model
            if not self._warm(model):
                fair = [device for device in self._undecided() if not self._is_owed(device, head)]
                self._place(model, fair, now)
            elif self._is_worth_a_copy(model):
                self._place(model, [d for d in self._undecided() if self._is_unfair(d, head)], now)
        oldest = [next(iter(jobs)) for jobs in pool.queue.by_model.values()]
        for job in self._placeable(sorted(oldest, key=lambda job: (-job.weight, job.turn))):
            if self._is_worth_a_copy(job.work.shape.model):
                idle = [device for device in self._undecided() if not device.batch]
                self._place(job.work.shape.model, idle, now)

    def _placeable(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            model = job.work.shape.model
            if not self._is_coming(model) and self.can_run(model):
                yield job

    def _is_worth_a_copy(self, model: ModelId) -> bool:
        """Otherwise a warm device would be done with its jobs before the copy was of use."""
        jobs = self._pool.queue.by_model[model]
        work = len(jobs) * next(iter(jobs)).size
        return work >= WORTH_A_COPY * self._pool.costs.load_seconds(model) * self._warm(model)

    def _is_unfair(self, device: Device, head: Job) -> bool:
        pool = self._pool
        patience = pool.patience(head.size + pool.costs.load_seconds(head.work.shape.model))
        return any(lead(job.path, head.path) > patience for job in device.batch)

    def _is_owed(self, device: Device, head: Job) -> bool:
        """Whether it is to its own jobs. The head may be next only as others wait for a load."""
        return any(lead(head.path, job.path) > head.size for job in device.batch)

    def _fill_spare_room(self, device: Device) -> None:
        absent = [m for m in self._models if m not in device.models and m not in self._retired]
        if fitting := [model for model in absent if self._fits(device, model)]:
            queued, calibrated = self._pool.queue.by_model, self._pool.costs.calibrated
            device.awaited = min(fitting, key=lambda m: (m not in queued, calibrated(m)))

    def _place(
        self, model: ModelId, devices: list[Device], now: float, *, forced: bool = False
    ) -> None:
        options = [
            (device, leaving)
            for device in devices
            if model not in device.models
            and self._can_hold(device, model)
            and (leaving := self._evictions(device, model, now, forced)) is not None
        ]
        if options:
            device, leaving = min(options, key=lambda option: self._upheaval(*option))
            device.awaited, device.leaving = model, leaving
            log.debug("%s is to load %s in place of %s", device.id, model, leaving)

    def _evictions(
        self, device: Device, model: ModelId, now: float, forced: bool
    ) -> tuple[ModelId, ...] | None:
        """The least recently used that make room. Those with started jobs go last, once done."""
        in_use, pool = device.models_in_use(), self._pool
        lacking = self._models[model].size_bytes - self._free_bytes(device)
        leaving = []
        for other in sorted(device.models, key=lambda m: (m in in_use, device.models[m].used_at)):
            if lacking <= 0:
                break
            stay = TENURE * pool.costs.load_seconds(other)
            settling = other in pool.queue.by_model and now < device.models[other].loaded_at + stay
            if not self._models[other].pinned and (forced or not settling):
                leaving.append(other)
                lacking -= self._models[other].size_bytes
        return tuple(leaving) if lacking <= 0 else None

    def _upheaval(self, device: Device, leaving: tuple[ModelId, ...]) -> tuple[float, ...]:
        return (
            not device.models_in_use().isdisjoint(leaving),
            sum(self._warm(model) == 1 for model in leaving),
            len(device.batch),
            max((device.models[model].used_at for model in leaving), default=-math.inf),
        )

    def _undecided(self) -> list[Device]:
        devices = self._pool.local.values()
        return [device for device in devices if device.loading is None and device.awaited is None]

    def _warm(self, model: ModelId) -> int:
        return sum(device.takes(model) for device in self._pool.responsive())

    def _is_coming(self, model: ModelId) -> bool:
        return any(model in (d.loading, d.awaited) for d in self._pool.local.values())

    def _fits(self, device: Device, model: ModelId) -> bool:
        size = self._models[model].size_bytes
        return model not in device.failed and size <= self._free_bytes(device)

    def _can_hold(self, device: Device, model: ModelId) -> bool:
        if model in device.failed:
            return False
        pinned = sum(o.size_bytes for o in self._held(device) if o.pinned and o.id != model)
        budget = device.memory_bytes
        return budget is None or pinned + self._models[model].size_bytes <= budget

    def _free_bytes(self, device: Device) -> float:
        if device.memory_bytes is None:
            return math.inf
        return device.memory_bytes - sum(model.size_bytes for model in self._held(device))

    def _held(self, device: Device) -> list[Model]:
        return [m for m in self._models.values() if m.id in device.models or m.id == device.loading]

    def _drop_forgotten(self) -> None:
        for model in [model for model in self._forgotten if not self._pool.in_use(model)]:
            self._forgotten.remove(model)
            self._retired.discard(model)
            self._models.pop(model, None)
            self._pool.costs.forget(model)
            for device in self._pool.local.values():
                device.models.pop(model, None)
                device.failed.discard(model)
                if model in device.leaving:
                    device.awaited, device.leaving = None, ()


def _begin_load(device: Device, model: ModelId) -> Load:
    load = Load(device.id, model, device.leaving)
    for evicted in device.leaving:
        del device.models[evicted]
    device.loading, device.awaited, device.leaving = model, None, ()
    return load
