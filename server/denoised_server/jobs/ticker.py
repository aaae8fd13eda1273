"""Keeps watchers informed while nothing happens to their jobs."""

import asyncio
import time

from denoised.v1 import images_pb2 as pb
from denoised_scheduler.values import Estimate
from denoised_server.jobs import states
from denoised_server.jobs.dispatcher import Dispatcher
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.roster import Roster

_HEARTBEAT_SECONDS = 15

# A job hears less often than every second if its turn is far off, in time or in places.
_UPDATES_PER_WAIT = 30
_PLACES_PER_SECOND = 20
# Sent in small bursts, so that a device's next order never waits behind thousands of them.
_JOBS_PER_BURST = 10
_BURST_GAP_SECONDS = 0.004


def quiet_seconds(estimate: Estimate | None) -> float:
    """How long a waiting job's watchers may go without another estimate."""
    if estimate is None:
        return 1
    wanted = max(estimate.start_in / _UPDATES_PER_WAIT, estimate.position / _PLACES_PER_SECOND)
    return min(max(wanted, 1), _HEARTBEAT_SECONDS)


async def keep_watchers_informed(roster: Roster, dispatcher: Dispatcher) -> None:
    while True:
        began = time.monotonic()
        due = [job for job in roster.jobs.values() if job.watchers and _is_due(job, began)]
        for count, job in enumerate(due, start=1):
            if not job.ending and _is_due(job, time.monotonic()):
                _inform(job, dispatcher)
            if count % _JOBS_PER_BURST == 0:
                await asyncio.sleep(_BURST_GAP_SECONDS)
        await asyncio.sleep(max(0, began + 0.5 - time.monotonic()))


def _is_due(job: LiveJob, now: float) -> bool:
    allowed = _HEARTBEAT_SECONDS if job.state == states.RUNNING else job.quiet_seconds
    return now - job.last_event_time >= allowed


def _inform(job: LiveJob, dispatcher: Dispatcher) -> None:
    estimate = dispatcher.estimate(job)
    if job.state != states.RUNNING:
        job.quiet_seconds = quiet_seconds(estimate)
        if dispatcher.waits_for_model(job):
            job.publish_progress(estimate, pb.PHASE_LOADING)
        elif estimate is None:
            job.publish(waiting=pb.Estimate())
    job.publish_state(estimate)
