"""Shows how a job is doing, on standard error: a bar on a terminal, and plain lines elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from denoised import Estimate, JobState, events
from denoised._cli.terminal import duration, note

Show = Callable[[events.Waiting | events.Progress], None]


def showing_progress() -> AbstractContextManager[Show]:
    console = Console(stderr=True)
    return _bar(console) if console.is_interactive else _lines()


def describe_wait(estimate: Estimate) -> str:
    parts = [f"position {estimate.position}"] if estimate.position else []
    if estimate.start_in is not None:
        parts.append(f"starts in {duration(estimate.start_in)}")
    if estimate.finish_in is not None:
        parts.append(f"done in {duration(estimate.finish_in)}")
    return ", ".join(parts)


def _describe(event: events.Waiting | events.Progress) -> str:
    if isinstance(event, events.Waiting):
        return f"{'paused' if event.state is JobState.PAUSED else 'queued'}: {describe_wait(event)}"
    doing: str = event.phase or "running"
    if doing in ("denoising", "running"):
        doing = f"step {event.step}/{event.total_steps}"
    return doing if event.finish_in is None else f"{doing}, {duration(event.finish_in)} left"


@contextmanager
def _bar(console: Console) -> Iterator[Show]:
    columns = SpinnerColumn(), BarColumn(24), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("accepted", total=None)

        def show(event: events.Waiting | events.Progress) -> None:
            bar.update(task, description=_describe(event))
            if isinstance(event, events.Progress) and event.total_steps:
                bar.update(task, completed=event.step, total=event.total_steps)

        yield show


@contextmanager
def _lines() -> Iterator[Show]:
    last: object = None

    def show(event: events.Waiting | events.Progress) -> None:
        nonlocal last
        # A log wants a line for each move in the queue and each tenth of the work.
        stage: object
        if isinstance(event, events.Waiting):
            stage = event.state, event.position
        else:
            stage = event.phase, 10 * event.step // max(event.total_steps, 1)
        if stage != last:
            note(_describe(event))
        last = stage

    yield show
