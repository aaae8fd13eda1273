"""Keeps watchers informed while nothing happens to their jobs."""

import asyncio
import time

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs import states
from denoised_server.jobs.dispatcher import Dispatcher
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.roster import Roster

_HEARTBEAT_SECONDS = 15
_UPDATES_PER_WAIT = 30  # a job that is far from its turn hears less often than every second
_JOBS_PER_TURN = 100


async def keep_watchers_informed(roster: Roster, dispatcher: Dispatcher) -> None:
    while True:
        await asyncio.sleep(1)
        watched = [job for job in roster.jobs.values() if job.watchers]
        for count, job in enumerate(watched, start=1):
            if not job.ending:
                _inform(job, dispatcher)
            if count % _JOBS_PER_TURN == 0:
                await asyncio.sleep(0)


def _inform(job: LiveJob, dispatcher: Dispatcher) -> None:
    quiet = time.monotonic() - job.last_event_time
    if job.state == states.RUNNING:
        if quiet >= _HEARTBEAT_SECONDS:
            job.publish_state(dispatcher.estimate(job))
    elif quiet >= 1:
        estimate = dispatcher.estimate(job)
        wait = estimate.start_in if estimate else 0
        if quiet >= min(wait / _UPDATES_PER_WAIT, _HEARTBEAT_SECONDS):
            if dispatcher.waits_for_model(job):
                job.publish_progress(estimate, pb.PHASE_LOADING)
            elif estimate is None:
                job.publish(waiting=pb.Estimate())
            job.publish_state(estimate)
