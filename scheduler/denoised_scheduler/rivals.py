"""How much other work the fairness rule will put before a waiting job."""

import math
from dataclasses import dataclass

from denoised_scheduler.job import Job
from denoised_scheduler.pool import Pool
from denoised_scheduler.shares import Account, rank

SAMPLE = 12  # siblings looked at on each level; they stand for the rest


@dataclass(frozen=True, slots=True)
class Rivals:
    """Works in device-seconds, which `scale` converts the queue's sizes to."""

    pool: Pool
    job: Job
    scale: float
    now: float

    def work_ahead(self, horizon: float) -> float:
        """What is waiting already, and what will arrive and overtake within the horizon."""
        priority, tenant, user = self.job.path
        work = 0.0
        if self.job.device is None:  # a paused job goes first in its class
            work = self._own_line()
            work += self._siblings(user, tenant, work, horizon)
            work += self._siblings(tenant, priority, work, horizon)
        return work + self._classes(priority, work, horizon)

    def _own_line(self) -> float:
        job, user, queue = self.job, self.job.path[2], self.pool.queue
        queued = self.pool.jobs.get(job.work.id) is job
        others = user.waiting - queued
        if not others:
            return 0
        paused = user.waiting - queue.line_length(user)
        mean = (user.backlog - queued * job.size) / others
        return (paused + queue.place_in_line(job)) * mean * self.scale

    def _siblings(self, own: Account, parent: Account, work: float, horizon: float) -> float:
        ranking = own.siblings.ranking()
        if len(own.siblings.accounts) == 1 and own.live:
            return 0
        tag = own.tag + work / own.weight
        count = ranking.bisect_left((tag, own.turn if own.waiting else math.inf))
        step = max(count / SAMPLE, 1)
        taken = rates = 0.0
        for index in range(min(count, SAMPLE)):
            rival = ranking[int((index + 0.5) * step)][2]
            if rival is not own:
                taken += step * self._taken_by(rival, tag - rival.tag, horizon)
                rates += step * self._rate(rival)
        # Those who have nothing waiting now will join at the clock, so ahead of a distant tag.
        strangers = max(self._rate(parent) - self._rate(own) - rates, 0)
        distance = (tag - own.siblings.clock) * own.weight / (self.job.size * self.scale)
        return taken + strangers * horizon * min(max(distance, 0), 1)

    def _classes(self, own: Account, work: float, horizon: float) -> float:
        own.siblings.catch_up()
        typical = self.pool.typical
        tag = rank(own, typical) + work / own.weight
        gaps = [(rival, tag - rank(rival, typical)) for rival in own.siblings.accounts.values()]
        return sum(
            self._taken_by(rival, gap, horizon)
            for rival, gap in gaps
            if rival is not own and gap >= 0
        )

    def _taken_by(self, rival: Account, gap: float, horizon: float) -> float:
        """A rival starts whole jobs until it has closed the gap or has run out."""
        backlog = rival.backlog * self.scale
        each = backlog / rival.waiting if backlog > 0 else self.job.size * self.scale
        entitled = (gap * rival.weight // each + 1) * each
        return min(entitled, backlog + self._rate(rival) * horizon)

    def _rate(self, account: Account) -> float:
        return account.rate(self.now, self.pool.rate_window)
