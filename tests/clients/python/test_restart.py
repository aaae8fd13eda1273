import asyncio

import pytest

from denoised import AsyncClient, Client, errors, events
from tests.support.server import Server


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restart")
    with Server(folder, "fake:step=0.02", config="grace_seconds = 1") as server:
        yield server


@pytest.fixture
def server(shared_server):
    return shared_server if shared_server.process.poll() is None else shared_server.start()


async def test_only_the_attached_job_is_lost_when_the_server_is_killed(server):
    async with AsyncClient(server.url) as client:
        submitted = await client.submit("p", steps=60, seed=1)
        async with (
            client.stream("p", steps=60, seed=1, detach=True) as detached,
            client.watch(submitted.id) as watched,
            client.stream("p", steps=500) as attached,
        ):
            server.kill()
            with pytest.raises(errors.UnavailableError, match=attached.job.id):
                await attached.result()
            *jobs, _ = await asyncio.gather(
                detached.result(),
                watched.result(),
                client.generate("sent while the server is down"),
                asyncio.to_thread(server.start),
            )
        assert [job.state for job in jobs] == ["succeeded"] * 3
        assert jobs[0].image.to_pil().tobytes() == jobs[1].image.to_pil().tobytes()
        assert len([job async for job in client.list_jobs()]) == 4


def test_detached_job_is_followed_across_a_graceful_restart(server):
    with Client(server.url) as client, client.stream("p", steps=120, detach=True) as stream:
        server.terminate()
        server.start(wait=False)
        kinds = [type(event) for event in stream]
    assert kinds.count(events.Snapshot) > 1
    assert kinds.count(events.ImageReady) == 1
    assert stream.result().image.to_pil().size == (16, 16)


def test_server_that_stays_away_is_given_up_on(server):
    with (
        Client(server.url, retry_for=0.5) as client,
        client.stream("p", steps=500, detach=True) as stream,
    ):
        server.kill()
        with pytest.raises(errors.UnavailableError, match=server.url):
            stream.result()
