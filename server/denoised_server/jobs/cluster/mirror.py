"""Keeps this replica's roster and scheduler a copy of the jobs in Redis.

Every replica so runs the one fairness rule over the whole queue.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from denoised.v1 import images_pb2 as pb
from denoised_scheduler.values import QueueFull
from denoised_server.jobs import states
from denoised_server.jobs.archive import Archive
from denoised_server.jobs.catalog import Catalog
from denoised_server.jobs.dispatcher import MAX_CRASHES, Dispatcher, crashed_too_often, model_gone
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.pool import Pool
from denoised_server.jobs.records import revive, view_of
from denoised_server.jobs.roster import Roster
from denoised_server.jobs.stopwatch import Stopwatch
from denoised_server.store.redis.rows import SharedJob

_UNSERVED_SECONDS = 600  # how long jobs wait for some replica to serve their model again


class Mirror:
    def __init__(
        self,
        replica: str,
        *,
        pool: Pool,
        catalog: Catalog,
        roster: Roster,
        archive: Archive,
        dispatcher: Dispatcher,
    ) -> None:
        # The other replicas that it has heard of, and the scheduler's names for their devices.
        self.others: dict[str, set[str]] = {}
        self.claiming: set[str] = set()  # jobs between our claim and their start
        self._replica = replica
        self._shell = pool.shell
        self._catalog = catalog
        self._roster = roster
        self._archive = archive
        self._dispatcher = dispatcher
        self._may_claim = False
        self._latest: WeakKeyDictionary[LiveJob, SharedJob] = WeakKeyDictionary()
        self._device_of: dict[str, str] = {}  # for jobs that are elsewhere
        self._jobs_on: defaultdict[str, dict[str, LiveJob]] = defaultdict(dict)
        self._unserved: dict[str, float] = {}  # jobs, and since when
        roster.on_reprieved = self._reprieve
        dispatcher.on_model_gone = self._lose_model

    def latest(self, job: LiveJob) -> SharedJob | None:
        return self._latest.get(job)

    def device_id(self, replica: str, device: str) -> str:
        self.others.setdefault(replica, set()).add(name := f"{replica}/{device}")
        return name

    def allow_claims(self, may_claim: bool) -> None:
        """Otherwise the scheduler is not shown the queue, so it goes on with what it has begun."""
        self._may_claim = may_claim
        self.review()

    def review(self) -> None:
        """Call it when the models that are served have changed."""
        for job in list(self._roster.jobs.values()):
            if not (job.ending or job.device):
                self._schedule(job)

    def hear(self, shared: SharedJob, *, may_be_new: bool) -> None:
        record = shared.record
        job = self._roster.jobs.get(record.id)
        if job is None and (record.expire_time or not may_be_new):
            self._vacate(record.id)
            return
        if job is None:
            self._roster.add(job := revive(record))
            if shared.holder == self._replica and not job.spec.detach:
                # Its caller was told that it could not be stored.
                self._dispatcher.end(job, None)
        before, self._latest[job] = self._latest.get(job), shared
        if shared.holder != self._replica and not job.spec.detach:
            self.others.setdefault(shared.holder, set())
        if not job.ending:
            self._follow(job, shared, before)

    def end(self, job: LiveJob, ended: pb.Job) -> None:
        if not job.ending:
            if job.elsewhere and ended.state == states.SUCCEEDED:
                self.advance(job, ended.progress.step, ended.progress.total_steps)
            self._dispatcher.withdraw(job)
            self._roster.ended_elsewhere(job, ended)
        self._vacate(job.id)

    def advance(self, job: LiveJob, step: int, total_steps: int) -> None:
        """News comes in batches, but watchers hear of every step."""
        first = job.step if job.phase == pb.PHASE_ENCODING else job.step + 1
        for each in range(min(first, step), step + 1):
            if job.advance(each, total_steps) and job.watchers:
                job.publish_progress(self._dispatcher.estimate(job))

    def abandoned_by(self, gone: Collection[str]) -> list[str]:
        """Cancels the jobs whose calls went with these replicas. Gives those that they claimed."""
        claimed = []
        for job, shared in list(self._latest.items()):
            if job.ending:
                continue
            if shared.holder in gone and job.held_elsewhere and not job.spec.detach:
                self._dispatcher.end(job, None)
            elif shared.replica in gone:
                claimed.append(job.id)
        return claimed

    def fail_unserved(self) -> None:
        for job_id, since in list(self._unserved.items()):
            job = self._roster.jobs.get(job_id)
            if job is None or job.ending:
                del self._unserved[job_id]
            elif not job.elsewhere and time.monotonic() - since > _UNSERVED_SECONDS:
                self._dispatcher.end(job, model_gone(job.spec.model))

    def _follow(self, job: LiveJob, shared: SharedJob, before: SharedJob | None) -> None:
        record = shared.record
        if record.expire_time:
            self.end(job, view_of(record))
            return
        # Only what has changed, or an old message would undo a change of our own.
        if before and record.spec != before.record.spec:
            self._follow_spec(job, pb.JobSpec.FromString(record.spec))
        if not before or shared.holder != before.holder:
            job.held_elsewhere = shared.holder != self._replica

        is_ours = shared.replica == self._replica
        if job.device:
            if is_ours or record.attempt < job.attempt:
                return
            self._let_go(job)
        elif job.id in self.claiming and not job.elsewhere and (is_ours or not shared.replica):
            return
        # A replica seldom dies of a job, and running alone is slow, so its first death is excused.
        lease_ran_out = record.attempt > job.attempt
        is_suspect = record.crashes > (1 if lease_ran_out else 0)
        job.attempt, job.crashes = record.attempt, record.crashes
        if before and record.body != before.record.body and not is_ours:
            self._follow_body(job, view_of(record))
        if shared.replica and not is_ours:
            self._place(job, self.device_id(shared.replica, shared.device), record.state)
        else:
            self._queue(job, alone=is_suspect)
            if is_ours:
                self._archive.save_soon(job)  # gives up a claim that came to nothing

    def _follow_spec(self, job: LiveJob, spec: pb.JobSpec) -> None:
        job.spec.detach = spec.detach
        if (spec.priority, spec.preview_every) != (job.spec.priority, job.spec.preview_every):
            try:
                self._dispatcher.set_priority(job, spec.priority)
            except QueueFull:  # but another replica has allowed it, so it is enqueued afresh
                self._dispatcher.withdraw(job)
                job.spec.priority = spec.priority
            self._dispatcher.set_preview_every(job, spec.preview_every)
            job.publish(snapshot=job.view(self._dispatcher.estimate(job)))

    def _follow_body(self, job: LiveJob, view: pb.Job) -> None:
        lap, job.stopwatch = job.stopwatch.lap, Stopwatch(view)
        job.stopwatch.lap = lap
        job.warnings = list(view.warnings)
        if job.elsewhere and view.progress.step > job.step:
            self.advance(job, view.progress.step, view.progress.total_steps)

    def _place(self, job: LiveJob, device: str, state: int) -> None:
        if self._device_of.get(job.id) != device:
            self._vacate(job.id)
        job.elsewhere = True
        self._device_of[job.id] = device
        self._jobs_on[device][job.id] = job
        was = job.state
        if was == states.QUEUED:
            job.move(states.RUNNING)
        if job.state != state:
            job.move(states.PAUSED if state == states.PAUSED else states.RUNNING)
        self._schedule(job)
        if job.watchers and job.state != was:
            job.publish_state(self._dispatcher.estimate(job))

    def _queue(self, job: LiveJob, *, alone: bool) -> None:
        if job.elsewhere:
            self._vacate(job.id)
            self._shell.change().requeue(job.id, self._shell.now())
            self._shell.change().run_alone(job.id, alone, self._shell.now())
            self._dispatcher.move(job, states.QUEUED)
            job.elsewhere = False
        if job.crashes >= MAX_CRASHES:
            self._dispatcher.end(job, crashed_too_often())
        else:
            self._schedule(job)

    def _schedule(self, job: LiveJob) -> None:
        """Show the scheduler the job, under its model's present version, or else hide it."""
        model = self._catalog.get(job.spec.model) or self._catalog.elsewhere.get(job.spec.model)
        if model:
            self._unserved.pop(job.id, None)
        elif self._may_claim:
            self._unserved.setdefault(job.id, time.monotonic())
        is_wanted = model is not None and (self._may_claim or job.elsewhere)
        key = self._dispatcher.model_key(job)
        if key and not (is_wanted and model and key == model.key):
            self._dispatcher.withdraw(job)
        if is_wanted and not self._dispatcher.scheduled(job.id):
            self._dispatcher.enqueue(job, admitted=True)
        if is_wanted and job.elsewhere:
            self._state_jobs_on(self._device_of[job.id])

    def _state_jobs_on(self, device: str) -> None:
        def in_state(state: pb.JobState) -> Sequence[str]:
            return [job.id for job in self._jobs_on[device].values() if job.state == state]

        running, paused = in_state(states.RUNNING), in_state(states.PAUSED)
        self._shell.change().set_foreign_jobs(device, running, paused, self._shell.now())

    def _vacate(self, job_id: str) -> None:
        if device := self._device_of.pop(job_id, None):
            del self._jobs_on[device][job_id]
            if not self._jobs_on[device]:
                del self._jobs_on[device]

    def _let_go(self, job: LiveJob) -> None:
        """Our lease ran out, and the job is no longer ours."""
        self._dispatcher.withdraw(job)
        job.move(states.QUEUED)
        job.device = None

    def _reprieve(self, job: LiveJob) -> None:
        if job.device:
            self._let_go(job)
        if shared := self._latest.get(job):
            self._follow(job, shared, shared)
        else:
            self._schedule(job)

    def _lose_model(self, job: LiveJob) -> None:
        if job.spec.model in self._catalog.elsewhere:
            self._schedule(job)
        else:
            self._dispatcher.end(job, model_gone(job.spec.model))
