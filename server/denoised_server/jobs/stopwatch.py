import time
from typing import Literal, get_args

from denoised.v1 import images_pb2 as pb
from denoised_server.times import seconds_of, set_seconds

Lap = Literal["queued", "loading", "encoding", "denoising", "paused", "decoding"]
_LAPS: tuple[Lap, ...] = get_args(Lap)


class Stopwatch:
    """Splits a job's wall time into laps, so that its timings always add up to it."""

    __slots__ = ("_batched", "_device_time", "_laps", "_passes", "lap", "lap_began")

    def __init__(self, view: pb.Job) -> None:
        self._laps: dict[Lap, float] = dict.fromkeys(_LAPS, 0)
        self._passes = view.progress.step
        self._device_time = self._batched = 0.0
        if view.HasField("timings"):
            earlier = view.timings
            self._laps = {lap: seconds_of(getattr(earlier, lap)) for lap in _LAPS}
            self._device_time = seconds_of(earlier.device_time)
            self._batched = earlier.mean_batch_size * self._passes
        self.lap: Lap = "queued"
        # Time that a restart left unaccounted for counts as waiting.
        self.lap_began = seconds_of(view.create_time) + sum(self._laps.values())

    def switch(self, lap: Lap, now: float) -> None:
        self._laps[self.lap] += now - self.lap_began
        self.lap, self.lap_began = lap, now

    def blame_loading(self, seconds: float) -> None:
        """Some of this wait in the queue was for the model."""
        seconds = min(seconds, time.time() - self.lap_began)
        self._laps["queued"] -= seconds
        self._laps["loading"] += seconds

    def charge(self, device_seconds: float, batch_size: int | None) -> None:
        self._device_time += device_seconds
        if batch_size:
            self._passes += 1
            self._batched += batch_size

    def read(self, now: float, timings: pb.Timings) -> None:
        for lap, seconds in self._laps.items():
            if lap == self.lap:
                seconds += now - self.lap_began
            set_seconds(getattr(timings, lap), seconds)
        set_seconds(timings.device_time, self._device_time)
        timings.mean_batch_size = self._batched / max(self._passes, 1)
