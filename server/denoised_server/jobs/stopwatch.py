import time
from typing import Literal, get_args

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs.times import duration, seconds_of

Lap = Literal["queued", "loading", "encoding", "denoising", "paused", "decoding"]
_LAPS: tuple[Lap, ...] = get_args(Lap)


class Stopwatch:
    """Splits a job's wall time into laps, so that its timings always add up to it."""

    __slots__ = ("_batched", "_device_time", "_lap", "_laps", "_passes", "_since")

    def __init__(self, earlier: pb.Timings, passes: int, create_time: float) -> None:
        self._laps = {lap: seconds_of(getattr(earlier, lap)) for lap in _LAPS}
        self._device_time = seconds_of(earlier.device_time)
        self._passes = passes
        self._batched = earlier.mean_batch_size * passes
        self._lap: Lap = "queued"
        # Time that a restart left unaccounted for counts as waiting.
        self._since = create_time + sum(self._laps.values())

    def switch(self, lap: Lap) -> None:
        if lap != self._lap:
            self._catch_up(time.time())
            self._lap = lap

    def blame_loading(self, seconds: float) -> None:
        """Some of the wait so far was for the model."""
        self._catch_up(time.time())
        seconds = min(seconds, self._laps["queued"])
        self._laps["queued"] -= seconds
        self._laps["loading"] += seconds

    def charge(self, device_seconds: float, batch_size: int | None) -> None:
        self._device_time += device_seconds
        if batch_size:
            self._passes += 1
            self._batched += batch_size

    def read(self, now: float) -> pb.Timings:
        self._catch_up(now)
        return pb.Timings(
            device_time=duration(self._device_time),
            mean_batch_size=self._batched / max(self._passes, 1),
            **{str(lap): duration(seconds) for lap, seconds in self._laps.items()},
        )

    def _catch_up(self, now: float) -> None:
        self._laps[self._lap] += now - self._since
        self._since = now
