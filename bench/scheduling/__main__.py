import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.scheduling import comparison, overhead, targets
from bench.scheduling.targets import Fleet
from bench.scheduling.traffic import GPU, SMALL

FOUR, MANY = Fleet("4 GPUs", GPU, 4, 1), Fleet("64 GPUs", GPU, 64, 1)
BATCHING = Fleet("1 device that batches", SMALL, 1, 16)
JOBS = {FOUR: 4000, MANY: 8000, BATCHING: 12_000}
PARTS = ("goals", "comparison", "replicas", "overhead")

Rows = Iterator[tuple[str, str]]


def goals(fleet: Fleet, jobs: int) -> Rows:
    yield "worst share error (goal: 2%)", f"{targets.worst_share_error(fleet, jobs):.1%}"
    premium = targets.premium_in_a_flood(fleet, 30)
    yield "passes that begin while a premium job waits (0)", str(premium.most_pieces_waited)
    slowdowns = f"median {median(premium.slowdowns):.2f}×, most {max(premium.slowdowns):.2f}×"
    yield "its run against its idle time (1.3×)", slowdowns
    for many, few in dict.fromkeys([(120, 4), (30 * fleet.slots, fleet.slots)]):
        ratio = targets.behind_a_flood(fleet, many) / targets.behind_a_flood(fleet, few)
        yield f"4 jobs behind {many} against behind {few} (1×)", f"{ratio:.2f}×"
    share = targets.background_share(fleet, jobs)
    yield "background's part of its share under premium load (100%)", f"{share:.1%}"
    for name, mixed in (("one class (1.05×)", False), ("three classes", True)):
        ratio = targets.latency_against_fifo(fleet, jobs // 2, all_classes=mixed)
        yield f"mean latency against FIFO, {name}", f"{ratio:.2f}×"
    for name, open_loop in (("a steady number in flight", False), ("Poisson arrivals", True)):
        middle, tail = targets.estimate_errors(fleet, jobs // 2, open_loop=open_loop)
        yield f"error of finish_in, {name} (10%)", f"median {middle:.1%}, p90 {tail:.0%}"
    result = targets.deadlines_in_overload(fleet, jobs)
    classes = ", ".join(f"{name} {part:.0%}" for name, part in result.admitted_by_class.items())
    yield "deadlines met at twice capacity (99%)", f"{result.met:.1%}"
    yield "  devices busy (95%)", f"{result.busy:.1%}"
    yield "  admitted", f"{result.admitted:.0%} ({classes})"
    yield "two executors against two servers (90%)", f"{targets.two_executors(fleet, 1000):.0%}"


def compared(results: comparison.Results) -> Rows:
    for name, panels in results.items():
        yield name, ", ".join(f"{p} {s.median:.0f} / {s.p95:.0f} s" for p, s in panels.items())


def replicas() -> Rows:
    hardware = replace(GPU, pass_seconds=0.1, encode_seconds=0, decode_seconds=0, outliers=0)
    one, eight = (targets.replicas(hardware, count, seconds=60) for count in (1, 8))
    yield "throughput against 8 times one's (90%)", f"{eight.throughput / 8 / one.throughput:.0%}"
    yield "worst class share error (5%)", f"{eight.worst_share_error:.1%}"
    yield "claims lost", f"{eight.lost_claims:.0%}"


def costs() -> Rows:
    few, many = overhead.decision_seconds(1000, 100_000)
    yield "a decision with 1,000 queued", _micro(few)
    yield "with 100,000 from 10,000 users (3×)", f"{_micro(many)}, {many / few:.2f}×"
    for jobs, users in ((256, 1), (256, 32), (10_000, 1), (10_000, 1000)):
        yield f"a job, {jobs:,} in flight from {users:,}", _micro(overhead.job_seconds(jobs, users))
    for users in (1, 1000):
        seconds = overhead.estimate_seconds(10_000, users)
        yield f"an estimate, 10,000 queued from {users:,}", _micro(seconds)


def _micro(seconds: float) -> str:
    return f"{1e6 * seconds:.0f} µs"


def show(title: str, rows: Rows) -> None:
    print(f"\n{title}")
    for name, value in rows:
        print(f"  {name:<58} {value}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scheduling")
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--plot", type=Path, help="a PNG file for the comparison")
    options = parser.parse_args()
    parts = options.only or PARTS
    if "goals" in parts:
        for fleet, jobs in JOBS.items():
            show(f"Simulated: {fleet.name}", goals(fleet, jobs))
    if "comparison" in parts:
        results = {fleet.name: comparison.compare(fleet) for fleet in (FOUR, MANY)}
        for name, result in results.items():
            show(f"Simulated: median / p95 latency on {name}", compared(result))
        if options.plot:
            comparison.plot(results, options.plot)
    if "replicas" in parts:
        show("Simulated: 8 replicas", replicas())
    if "overhead" in parts:
        show("The scheduler's own processor time", costs())


main()
