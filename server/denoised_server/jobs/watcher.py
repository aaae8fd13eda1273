import asyncio

from denoised.v1 import images_pb2 as pb
from denoised_server.jobs.refusals import Refusal

_BUFFER_SIZE = 64


class Watcher:
    """One reader's events. Adding one never waits, and the buffer never grows past its bound."""

    __slots__ = ("_events", "_refusal", "_waiter")

    def __init__(self) -> None:
        self._events: list[pb.JobEvent] = []
        self._refusal: Refusal | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: pb.JobEvent) -> None:
        self._events.append(event)
        if len(self._events) > _BUFFER_SIZE:
            self._keep_latest()
        self._wake()

    def break_off(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._wake()

    async def get(self) -> pb.JobEvent:
        while not self._events:
            if self._refusal:
                raise self._refusal
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._events.pop(0)

    def _keep_latest(self) -> None:
        # The oldest stays, because it may be the snapshot that must come first.
        oldest, *rest = self._events
        latest = {(e.WhichOneof("event"), e.preview.image_index): i for i, e in enumerate(rest)}
        self._events = [oldest, *(rest[index] for index in sorted(latest.values()))]

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
