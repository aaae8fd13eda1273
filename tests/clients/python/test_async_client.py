import asyncio

import pytest

from denoised import AsyncClient, JobState, errors, events


@pytest.fixture
async def aclient(server, client):
    async with AsyncClient(server.url) as aclient:
        yield aclient


async def ending_of(aclient, job_id):
    async for event in aclient.watch(job_id, timeout=20):
        if isinstance(event, events.Finished):
            return event.job.state
    return None


async def first(stream, kind):
    async for event in stream:
        if isinstance(event, kind):
            return event
    return None


async def test_stream_runs_from_snapshot_to_images_and_finish(aclient):
    stream = aclient.stream("p", model="slow", steps=3, preview_every=1, image_count=2)
    seen = [event async for event in stream]
    assert isinstance(seen[0], events.Snapshot)
    steps = [event.step for event in seen if isinstance(event, events.Progress)]
    assert steps == sorted(steps)
    assert steps[-1] == 3
    previews = [event for event in seen if isinstance(event, events.Preview)]
    assert previews[0].data.startswith(b"\xff\xd8")
    job = await stream.result()
    assert seen[-3:] == [*map(events.ImageReady, job.images), events.Finished(job)]


async def test_queued_job_reports_its_position_and_can_be_promoted(aclient):
    async with aclient.stream("ahead", model="slow") as ahead:
        await first(ahead, events.Progress)
        async with aclient.stream("behind", model="slow") as stream:
            waiting = await first(stream, events.Waiting)
            assert (waiting.position, waiting.state) == (1, JobState.QUEUED)
            assert waiting.finish_in > waiting.start_in
            await stream.update(priority="premium")
            assert (await first(stream, events.Snapshot)).job.spec.priority == "premium"


async def test_refused_update_leaves_the_job_running_until_it_is_cancelled(aclient):
    async with aclient.stream("p", model="slow") as stream:
        with pytest.raises(errors.InvalidSpecError, match="priority"):
            await stream.update(priority="royal")
        await stream.update(preview_every=1)
        assert await first(stream, events.Preview)
        await stream.cancel()
        assert (await first(stream, events.Finished)).job.state is JobState.CANCELLED
        with pytest.raises(errors.JobCancelledError):
            await stream.result()


async def test_leaving_cancels_an_attached_job(aclient):
    async with aclient.stream("p", model="slow") as in_block:
        pass
    assert await ending_of(aclient, in_block.job.id) == "cancelled"
    in_loop = aclient.stream("p", model="slow")
    await first(in_loop, events.Snapshot)
    assert await ending_of(aclient, in_loop.job.id) == "cancelled"


async def test_leaving_spares_a_detached_or_watched_job(aclient):
    async with aclient.stream("p", model="slow", steps=4, detach=True) as stream:
        pass
    async with aclient.watch(stream.job.id):
        pass
    assert await ending_of(aclient, stream.job.id) == "succeeded"


async def test_cancelling_the_task_cancels_the_job(aclient):
    task = asyncio.create_task(aclient.generate("p", model="slow"))
    while not (job := await anext(aclient.list_jobs(states=["running"]), None)):
        await asyncio.sleep(0.02)
    task.cancel()
    assert await ending_of(aclient, job.id) == "cancelled"
    assert task.cancelled()


async def test_closing_a_stream_ends_its_reader_without_cancelling_that_task(aclient):
    async with aclient.stream("p", model="slow") as stream:
        await first(stream, events.Progress)
        reader = asyncio.create_task(first(stream, events.Finished))
        await asyncio.sleep(0)
    assert await reader is None


async def test_watch_can_leave_the_images_out(aclient):
    job = await aclient.submit("p")
    seen = [event async for event in aclient.watch(job.id, omit_images=True)]
    assert not any(isinstance(event, events.ImageReady) for event in seen)
    assert len((await aclient.read_image(job.id)).data) == seen[-1].job.image.size_bytes


async def test_tasks_share_a_client(aclient):
    image = (await aclient.generate("p")).image
    jobs = await asyncio.gather(
        *(aclient.generate("p", seed=n, init_image=image) for n in range(24))
    )
    assert [job.image.seed for job in jobs] == list(range(24))


def test_client_outlives_an_event_loop(server):
    aclient = AsyncClient(server.url)
    for _ in range(2):
        assert [model.name for model in asyncio.run(aclient.list_models())] == ["quick", "slow"]
