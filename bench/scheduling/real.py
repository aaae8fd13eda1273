"""The scheduler's goals on real servers with `demo`: `python -m bench.scheduling.real`."""

import argparse
import asyncio
import random
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import monotonic
from typing import Unpack

from bench.scheduling.traffic import percentile
from denoised import AsyncClient, Job, JobOptions, events
from tests.support.server import Server

PROMPT = "a red circle on blue"
KEYS = {"big": "big-tenant-benchmark-key", "small": "small-tenant-benchmark-key"}
# One thread, which leaves a core to the event loop and to this load generator.
THREADS = "threads = 1\n"
TENANTS = "".join(
    f'[tenants.{name}]\nkeys = ["{KEYS[name]}"]\nweight = {weight}\n'
    for name, weight in (("big", 3), ("small", 1))
)


@dataclass(frozen=True, slots=True)
class Call:
    job: Job
    predicted: float
    began: float
    ended: float

    @property
    def latency(self) -> float:
        return self.ended - self.began


@dataclass(frozen=True, slots=True)
class Rig:
    server: Server
    big: AsyncClient
    small: AsyncClient
    scale: float  # on every duration

    async def cap_batches(self, size: int) -> None:
        config = f"{THREADS}[scheduler]\nmax_batch_size = {size}\n{TENANTS}"
        await asyncio.to_thread(self.server.reread, config)


Caller = Callable[[], Awaitable[Call]]


async def call(client: AsyncClient, **spec: Unpack[JobOptions]) -> Call:
    began, predicted = monotonic(), 0.0
    async with client.stream(PROMPT, **spec) as stream:
        async for event in stream:
            if isinstance(event, events.Snapshot) and event.job.estimate:
                predicted = event.job.estimate.finish_in or 0
        return Call(await stream.result(), predicted, began, monotonic())


@asynccontextmanager
async def flood(callers: Iterable[Caller]) -> AsyncIterator[list[Call]]:
    """Each caller calls again as soon as it is answered. Leaving cancels their jobs."""
    done: list[Call] = []

    async def repeat(caller: Caller) -> None:
        while True:
            done.append(await caller())

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(caller)) for caller in callers]
        yield done
        for task in tasks:
            task.cancel()
    await asyncio.sleep(0.3)


async def steady(callers: Iterable[Caller], seconds: float, warm_up: float = 3) -> list[Call]:
    async with flood(callers) as done:
        await asyncio.sleep(warm_up)
        done.clear()
        await asyncio.sleep(seconds)
        return done[:]


def mixed(client: AsyncClient, rng: random.Random, user: str = "") -> Caller:
    return lambda: call(client, steps=rng.choice([10, 20, 30]), user=user)


async def batching(rig: Rig) -> None:
    rates = {}
    for cap in (16, 1):
        await rig.cap_batches(cap)
        seconds = 10 * rig.scale
        done = await steady([mixed(rig.big, random.Random(1))] * 32, seconds)
        rates[cap] = sum(each.job.spec.steps or 0 for each in done) / seconds
        batch = mean(each.job.timings.mean_batch_size for each in done)
        print(f"max_batch_size {cap}: {rates[cap]:.0f} steps/s, mean batch {batch:.1f}")
    await rig.cap_batches(16)
    print(f"batching gives {rates[16] / rates[1]:.2f}×")


async def shares(rig: Rig) -> None:
    big, small = partial(call, rig.big), partial(call, rig.small)
    flows: dict[str, tuple[float, Caller]] = {
        "a": (6, partial(big, priority="premium", user="a", steps=4)),
        "b": (6, partial(big, priority="premium", user="b", steps=20, image_count=2)),
        "c": (4, partial(small, priority="premium", user="c", steps=8, width=32, height=32)),
        "d": (1, partial(big, priority="standard", user="d", steps=3)),
        "e": (1, partial(big, priority="standard", user="e", steps=16)),
        "f": (1, partial(small, priority="background", user="f", steps=12)),
    }
    seconds = 90 * rig.scale
    done = await steady([caller for _, caller in flows.values()] * 20, seconds, warm_up=8)
    used = dict.fromkeys(flows, 0.0)
    for each in done:
        used[each.job.spec.user] += each.job.timings.device_time
    total, weights = sum(used.values()), sum(weight for weight, _ in flows.values())
    errors = [used[user] / total * weights / weight - 1 for user, (weight, _) in flows.items()]
    print(
        f"share errors over {len(done)} jobs: {', '.join(f'{error:+.1%}' for error in errors)}; "
        f"{total / seconds:.0%} of the time was charged"
    )


async def premium(rig: Rig) -> None:
    rng = random.Random(2)
    idle: list[Call] = []
    flooded: list[Call] = []

    async def probe(calls: list[Call], gap: float) -> None:
        for _ in range(4):
            await asyncio.sleep(gap * rng.uniform(1, 2))
            calls.append(await call(rig.small, priority="premium"))

    for _ in range(max(round(3 * rig.scale), 1)):
        await probe(idle, 0.05)
        async with flood([mixed(rig.big, rng)] * 48):
            await asyncio.sleep(1)
            await probe(flooded, 0.4)
    for name, calls in (("idle", idle), ("flooded", flooded)):
        waits = [each.job.timings.queued + each.job.timings.encoding for each in calls]
        print(
            f"premium, {name}: first step after {1e3 * median(waits):.0f} ms "
            f"(at most {1e3 * max(waits):.0f}), "
            f"latency {1e3 * median(each.latency for each in calls):.0f} ms, "
            f"batch at most {max(each.job.timings.mean_batch_size for each in calls):.1f}"
        )
    runs = [
        [c.job.timings.denoising + c.job.timings.decoding for c in cs] for cs in (idle, flooded)
    ]
    slowdowns = [run / median(runs[0]) for run in runs[1]]
    print(f"it then runs in {median(slowdowns):.2f}× its idle time (at most {max(slowdowns):.2f}×)")


async def light_user(rig: Rig) -> None:
    async def behind(theirs: int) -> tuple[float, int]:
        client = rig.big
        others = await asyncio.gather(*(client.submit(PROMPT, user="x") for _ in range(theirs)))
        began = monotonic()
        mine = await asyncio.gather(*(call(client, user="light") for _ in range(4)))
        seconds = monotonic() - began
        others = await asyncio.gather(*(client.cancel_job(job.id) for job in others))
        await asyncio.sleep(0.3)
        last = max(each.job.finish_time for each in mine if each.job.finish_time)
        return seconds, sum(job.finish_time < last for job in others if job.finish_time)

    for cap in (1, 16):
        await rig.cap_batches(cap)
        rounds = [(await behind(4), await behind(120)) for _ in range(max(round(3 * rig.scale), 1))]
        for theirs, results in zip((4, 120), zip(*rounds, strict=True), strict=True):
            seconds, ahead = map(median, zip(*results, strict=True))
            print(
                f"max_batch_size {cap}: 4 jobs behind {theirs} end in {seconds:.2f} s, "
                f"after {ahead:.0f} of those"
            )


async def estimates(rig: Rig) -> None:
    def report(load: str, calls: list[Call]) -> None:
        errors = [abs(each.predicted / each.latency - 1) for each in calls]
        bias = median(each.predicted / each.latency - 1 for each in calls)
        print(
            f"finish_in, {load}: median error {median(errors):.1%} (bias {bias:+.1%}), "
            f"90th percentile {percentile(errors, 90):.1%}, over {len(calls)} jobs"
        )

    rng, seconds = random.Random(3), 15 * rig.scale
    callers = [mixed(rig.big, rng, f"user{user}") for user in range(8)]
    done = await steady(callers * 8, seconds, warm_up=10)
    report("64 in flight", done)
    arrivals, per_second = [], 0.6 * len(done) / seconds
    for _ in range(round(per_second * seconds)):
        arrivals.append(asyncio.ensure_future(rng.choice(callers)()))
        await asyncio.sleep(rng.expovariate(per_second))
    report("Poisson at 60%", await asyncio.gather(*arrivals))


async def two_executors(folder: Path, scale: float) -> None:
    servers = [
        Server(folder / str(index), "demo", config=THREADS, devices=devices)
        for index, devices in enumerate(["cpu,cpu", "cpu", "cpu"])
    ]
    async with AsyncExitStack() as stack:
        for server in servers:
            stack.callback(server.start(wait=False).kill)
        for server in servers:
            server.wait_for_log("serving on")
        joint, *apart = [await stack.enter_async_context(AsyncClient(s.url)) for s in servers]

        async def steps(clients: list[AsyncClient]) -> int:
            rng = random.Random(4)
            done = await steady([mixed(client, rng) for client in clients] * 24, 8 * scale)
            return sum(each.job.spec.steps or 0 for each in done)

        ratios = sorted([await steps([joint, joint]) / await steps(apart) for _ in range(3)])
    print(f"two executors against two servers: {', '.join(f'{ratio:.0%}' for ratio in ratios)}")


ON_ONE_SERVER = {each.__name__: each for each in (batching, shares, premium, light_user, estimates)}


async def run(names: list[str], folder: Path, scale: float) -> None:
    if chosen := [ON_ONE_SERVER[name] for name in names if name in ON_ONE_SERVER]:
        with Server(folder / "one", "demo", config=THREADS + TENANTS) as server:
            async with (
                AsyncClient(server.url, api_key=KEYS["big"]) as big,
                AsyncClient(server.url, api_key=KEYS["small"]) as small,
            ):
                for measure in chosen:
                    await measure(Rig(server, big, small, scale))
    if two_executors.__name__ in names:
        await two_executors(folder, scale)


def main() -> None:
    known = [*ON_ONE_SERVER, two_executors.__name__]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every duration")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(options.names or known, Path(folder), options.scale))


if __name__ == "__main__":
    main()
