"""What the scheduler itself costs, in real processor time."""

import random
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import process_time

from bench.scheduling.traffic import GPU, SMALL, job, keep_busy, mixed_class, server
from denoised_scheduler.core import Scheduler
from denoised_scheduler.simulator import Simulation
from denoised_scheduler.values import Order, Policy

ROUNDS = 7


def decision_seconds(*queue_lengths: int) -> list[float]:
    """A job ends, another arrives and is estimated, and the next starts. Ten jobs a user."""
    cycles = [_decision_cycle(length) for length in queue_lengths]
    rounds = [[_seconds_each(cycle, 100) for cycle in cycles] for _ in range(ROUNDS)]
    return [median(column) for column in zip(*rounds, strict=True)]


def quiet_pass_seconds() -> float:
    """`record` and `decide` after a pass of 16 jobs that changes nothing."""
    simulation = server([SMALL])
    keep_busy(simulation, lambda: job(passes=10_000), 32)
    simulation.run(2)
    scheduler, (now, piece) = simulation.scheduler, simulation.pieces[-1]

    def report() -> None:
        scheduler.record(piece, now)
        scheduler.decide(now)

    return median(_seconds_each(report, 500) for _ in range(ROUNDS))


def _decision_cycle(queued: int) -> Callable[[], None]:
    room = 4 * queued
    scheduler = Scheduler(Policy(max_queued=room, max_queued_per_tenant=room, max_batch_size=1))
    simulation, rng = Simulation(scheduler, [GPU] * 4), random.Random(6)
    for index in range(queued):
        simulation.submit(job(mixed_class(rng), f"user{index // 10}"))
    simulation.run(2)
    running = {device: executor.order for device, executor in simulation.executors.items()}
    piece, now = simulation.pieces[-1][1], simulation.now

    def cycle() -> None:
        nonlocal now
        now += 7
        device = next(iter(running))
        (ended,) = running.pop(device)
        scheduler.record(replace(piece, device=device, rows={ended: 2}, seconds=28, passes=30), now)
        scheduler.remove(ended, now)
        work = job(mixed_class(rng), f"user{rng.randrange(queued // 10)}")
        scheduler.submit(work, now)
        scheduler.estimate(work.id, now)
        running.update((d.device, d.jobs) for d in scheduler.decide(now) if isinstance(d, Order))

    return cycle


def _seconds_each(action: Callable[[], None], times: int) -> float:
    began = process_time()
    for _ in range(times):
        action()
    return (process_time() - began) / times
