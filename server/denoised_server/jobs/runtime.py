"""The jobs layer as a whole: how its parts fit, and how it starts and stops."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from denoised_server.errors import OperatorError
from denoised_server.executors.fleet import Device
from denoised_server.jobs import refusals, states
from denoised_server.jobs.admin import Admin
from denoised_server.jobs.archive import Archive
from denoised_server.jobs.catalog import Catalog
from denoised_server.jobs.dispatcher import MAX_CRASHES, Dispatcher, crashed_too_often, model_gone
from denoised_server.jobs.intake import Intake
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.pool import Pool
from denoised_server.jobs.roster import Roster
from denoised_server.jobs.service import Jobs
from denoised_server.jobs.ticker import keep_watchers_informed
from denoised_server.jobs.times import seconds_of
from denoised_server.jobs.webhooks import Courier
from denoised_server.settings_sources import CurrentSettings
from denoised_server.store.sqlite import SqliteStore
from denoised_server.tasks import Tasks

_log = logging.getLogger(__name__)


class Runtime:
    def __init__(
        self, store: SqliteStore, devices: Mapping[str, Device], settings: CurrentSettings
    ) -> None:
        self._store = store
        self._settings = settings
        self._writes = Tasks()
        self._chores = Tasks()
        self._courier = Courier(store, settings)
        self._archive = archive = Archive(store, self._courier, settings)
        self._roster = roster = Roster(archive, self._writes, settings)
        self.pool = pool = Pool(devices, settings().policy())
        self._catalog = catalog = Catalog(pool, settings)
        self._dispatcher = dispatcher = Dispatcher(pool, catalog, roster, archive, self._writes)
        self._intake = intake = Intake(
            store=store,
            archive=archive,
            roster=roster,
            pool=pool,
            catalog=catalog,
            dispatcher=dispatcher,
            writes=self._writes,
            settings=settings,
        )
        self.jobs = Jobs(
            store=store,
            archive=archive,
            roster=roster,
            catalog=catalog,
            dispatcher=dispatcher,
            intake=intake,
            settings=settings,
        )
        self.admin = Admin(pool, catalog, intake, settings)

    @property
    def is_serving(self) -> bool:
        stuck = any(device.supervisor.stuck for device in self.pool.devices.values())
        can_work = bool(self.pool.warm and self._catalog.models())
        return can_work and not stuck and not self._intake.closed

    async def recover(self, *, jobs_can_crash_server: bool) -> None:
        """Bring back the stored jobs, so that they can be watched while the models load."""
        await self._store.delete_orphans()
        for record in await self._store.unfinished():
            job = LiveJob.from_record(record)
            self._roster.add(job)
            if record.state == states.RUNNING and jobs_can_crash_server:
                job.crashes += 1
            if not job.spec.detach:
                self._roster.end(job, None)
            elif job.crashes >= MAX_CRASHES:
                self._roster.end(job, crashed_too_often())
            elif record.state != job.state:
                self._writes.spawn(self._archive.save_if_possible(job))
        self._chores.spawn(self._courier.run())
        self._chores.spawn(self._archive.sweep())
        self._chores.spawn(keep_watchers_informed(self._roster, self._dispatcher))

    async def start(self) -> None:
        pool = self.pool
        pool.start()
        await pool.until(lambda: pool.last_loss or len(pool.budgets) == len(pool.devices))
        if pool.last_loss:
            raise OperatorError(pool.last_loss)
        try:
            for name, model in self._settings().served_models().items():
                await self._catalog.load(name, model)
        except refusals.Refusal as refusal:
            raise OperatorError(str(refusal)) from None
        recovered = [job for job in self._roster.jobs.values() if not job.ending]
        for job in recovered:
            self._requeue(job)
        if recovered:
            _log.info("going on with %d stored jobs", len(recovered))
        self._intake.closed = None
        pool.announce_change()

    async def drain(self, deadline: float) -> None:
        """Refuse new jobs, and wait for those that a stop would interrupt and that can finish."""
        self._intake.closed = refusals.draining
        self.pool.announce_change()
        at_stake = [
            job for job in self._roster.jobs.values() if job.callers or job.state != states.QUEUED
        ]
        while (left := deadline - time.monotonic()) > 0:
            at_stake = [job for job in at_stake if not job.ending]
            estimates = map(self._dispatcher.estimate, at_stake)
            if not any(e and seconds_of(e.finish_in) < left for e in estimates):
                return
            await asyncio.sleep(min(left, 0.05))

    async def save_the_rest(self, timeout: float) -> None:
        self._intake.closed = refusals.draining
        await self.pool.stop(timeout / 2)
        await self._dispatcher.stop()
        await self.flush(timeout / 2)
        for job in self._roster.jobs.values():
            for watcher in job.watchers:
                watcher.break_off(refusals.draining())

    async def flush(self, timeout: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._writes.wait(), timeout)

    async def close(self) -> None:
        await self._chores.cancel()
        await self._writes.cancel()
        await self._store.close()

    def _requeue(self, job: LiveJob) -> None:
        scheduler = self._settings().scheduler
        if job.spec.priority not in scheduler.classes:
            job.spec.priority = scheduler.default_class
        if self._catalog.get(job.spec.model):
            self._dispatcher.enqueue(job, admitted=True)
        else:
            self._roster.end(job, model_gone(job.spec.model))
