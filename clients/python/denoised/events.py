"""What a job's stream yields. Later versions may add kinds, so ignore those you do not know."""

from dataclasses import dataclass, field
from typing import TypeAlias

from denoised._values import Estimate, Image, Job, JobState, Progress

__all__ = ["Event", "Finished", "ImageReady", "Preview", "Progress", "Snapshot", "Waiting"]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The whole job: first, and again after an update or a reconnection."""

    job: Job


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiting(Estimate):
    """The job is queued or paused."""

    state: JobState


@dataclass(frozen=True, slots=True, kw_only=True)
class Preview:
    """A small picture of the coming image."""

    step: int
    image_index: int
    mime_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class ImageReady:
    """A whole image has arrived. Each comes once."""

    image: Image


@dataclass(frozen=True, slots=True)
class Finished:
    """Always last, whether the job succeeded, failed or was cancelled."""

    job: Job


Event: TypeAlias = Snapshot | Waiting | Progress | Preview | ImageReady | Finished
