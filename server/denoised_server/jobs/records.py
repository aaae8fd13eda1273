"""A job as a store holds it, and back."""

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs import states
from denoised_server.jobs.live import LiveJob
from denoised_server.store.records import JobRecord
from denoised_server.times import seconds_of


def record_of(job: LiveJob, body: pb.Job, attempt: int) -> JobRecord:
    """`body` is a view of the job without its spec."""
    key_is_free = body.state == states.CANCELLED or body.error.retryable
    return JobRecord(
        id=job.id,
        tenant=job.tenant,
        user=job.spec.user,
        state=body.state,
        attempt=attempt,
        crashes=job.crashes,
        idempotency_key=None if key_is_free else job.spec.idempotency_key or None,
        spec_digest=job.spec_digest,
        expire_time=seconds_of(body.expire_time) if body.HasField("expire_time") else None,
        trace=job.caller_trace,
        spec=job.spec.SerializeToString(),
        body=body.SerializeToString(),
    )


def view_of(record: JobRecord) -> pb.Job:
    view = pb.Job.FromString(record.body)
    view.spec.ParseFromString(record.spec)
    view.state = record.state  # type: ignore[assignment]
    return view


def revive(record: JobRecord) -> LiveJob:
    """Queued, whatever it was doing."""
    job = LiveJob(view_of(record), record.tenant, record.spec_digest, record.trace)
    job.attempt = record.attempt
    job.crashes = record.crashes
    return job
