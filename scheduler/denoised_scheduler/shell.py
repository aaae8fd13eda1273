"""Drives the pure core from an asyncio loop."""

import asyncio
import time
from collections.abc import Callable

from denoised_scheduler.core import Scheduler
from denoised_scheduler.values import Decision


class Shell:
    def __init__(self, core: Scheduler, apply: Callable[[Decision], None]) -> None:
        self._core = core
        self._apply = apply
        self._decision_due = False
        self._alarm: asyncio.TimerHandle | None = None

    @staticmethod
    def now() -> float:
        return time.monotonic()

    def change(self) -> Scheduler:
        """The core, to be told of an event. All events of one loop turn share one decision."""
        if not self._decision_due:
            self._decision_due = True
            asyncio.get_running_loop().call_soon(self._decide)
        return self._core

    def _decide(self) -> None:
        self._decision_due = False
        now = self.now()
        for decision in self._core.decide(now):
            self._apply(decision)
        if self._alarm:
            self._alarm.cancel()
        if (wake := self._core.next_wake(now)) is not None:
            # uvloop's timers count whole milliseconds, and a shorter wait would spin.
            delay = max(wake - now, 0.001)
            self._alarm = asyncio.get_running_loop().call_later(delay, self.change)
