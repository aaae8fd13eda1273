"""Carries progress and previews to the replicas that the watchers are on."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, ConfigDict

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs.cluster.mirror import Mirror
from denoised_server.jobs.live import LiveJob
from denoised_server.jobs.roster import Roster
from denoised_server.store.records import StoreUnavailable
from denoised_server.store.redis.feed import Feed

_GATHER_SECONDS = 0.1


class _Progress(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    replica: str
    steps: dict[str, tuple[int, int]] = {}  # by job: its step, and how many it has
    previews: dict[str, list[bytes]] = {}  # by job: denoised.v1.Preview messages


class Relay:
    def __init__(self, replica: str, feed: Feed, mirror: Mirror, roster: Roster) -> None:
        self._feed = feed
        self._mirror = mirror
        self._roster = roster
        self._unsent = _Progress(replica=replica)
        self._has_news = asyncio.Event()

    def stepped(self, job: LiveJob, step: int) -> None:
        self._unsent.steps[job.id] = (step, job.total_steps)
        self._has_news.set()

    def previewed(self, job: LiveJob, previews: Sequence[pb.Preview]) -> None:
        self._unsent.previews[job.id] = [preview.SerializeToString() for preview in previews]
        self._has_news.set()

    async def run(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            news, self._unsent = self._unsent, _Progress(replica=self._unsent.replica)
            with suppress(StoreUnavailable):
                await self._feed.announce(b"progress", news.model_dump_json().encode())
            await asyncio.sleep(_GATHER_SECONDS)

    def hear(self, text: bytes) -> None:
        news = _Progress.model_validate_json(text)
        for job_id, (step, total_steps) in news.steps.items():
            if job := self._run_by(news.replica, job_id):
                self._mirror.advance(job, step, total_steps)
        for job_id, previews in news.previews.items():
            if (job := self._run_by(news.replica, job_id)) and job.watchers:
                for data in previews:
                    job.publish(preview=pb.Preview.FromString(data))

    def _run_by(self, replica: str, job_id: str) -> LiveJob | None:
        job = self._roster.jobs.get(job_id)
        shared = self._mirror.latest(job) if job and job.elsewhere and not job.ending else None
        return job if shared and shared.replica == replica else None
