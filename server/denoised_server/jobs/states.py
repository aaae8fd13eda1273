"""Every legal change of a job's state."""

from collections.abc import Mapping

from denoised.v1 import images_pb2 as pb

QUEUED = pb.JOB_STATE_QUEUED
RUNNING = pb.JOB_STATE_RUNNING
PAUSED = pb.JOB_STATE_PAUSED
SUCCEEDED = pb.JOB_STATE_SUCCEEDED
FAILED = pb.JOB_STATE_FAILED
CANCELLED = pb.JOB_STATE_CANCELLED

_NEXT: Mapping[pb.JobState, set[pb.JobState]] = {
    QUEUED: {RUNNING, FAILED, CANCELLED},
    # Back to QUEUED when its executor is lost.
    RUNNING: {PAUSED, QUEUED, SUCCEEDED, FAILED, CANCELLED},
    # A job can be paused just as its images are on their way from the executor.
    PAUSED: {RUNNING, QUEUED, SUCCEEDED, FAILED, CANCELLED},
    SUCCEEDED: set(),
    FAILED: set(),
    CANCELLED: set(),
}


def check_change(old: pb.JobState, new: pb.JobState) -> None:
    if new not in _NEXT[old]:
        raise AssertionError(f"a {name_of(old)} job cannot become {name_of(new)}")


def name_of(state: pb.JobState) -> str:
    return pb.JobState.Name(state).removeprefix("JOB_STATE_").lower()
