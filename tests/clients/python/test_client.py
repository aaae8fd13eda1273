import dataclasses
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import pytest

from denoised import AsyncClient, Client, Control, JobState, Lora, errors, events
from tests.support.server import wait_until


def wait_for_state(client, state):
    return wait_until(lambda: next(client.list_jobs(states=[state]), None), 20, f"a {state} job")


def test_both_clients_have_the_same_methods():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(Client) == public(AsyncClient)


def test_generate_returns_a_plain_job_with_its_image(client, tmp_path):
    job = client.generate(prompt="p", steps=3, seed=7, width=24, metadata={"order": "1"})
    assert (job.state, job.warnings, job.error) == ("succeeded", (), None)
    assert (job.spec.steps, job.spec.metadata, job.image.seed) == (3, {"order": "1"}, 7)
    assert job.timings.denoising > 0
    assert job.create_time <= job.finish_time < job.expire_time
    assert job.image.to_pil().size == (24, 16)
    job.image.save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes() == job.image.data
    assert {pickle.loads(pickle.dumps(job))} == {job}
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.id = "other"


def test_images_over_4_mb_arrive_whole(client):
    job = client.generate("p", width=1280, height=1280, image_count=2, steps=1, seed=5)
    assert [image.seed for image in job.images] == [5, 6]
    for image in job.images:
        assert len(image.data) == image.size_bytes > 4 << 20
        image.to_pil().verify()
    assert client.read_image(job.id, 1) == job.images[1]


def test_inputs_reach_the_engine(client):
    picture = PIL.Image.new("RGB", (16, 16), "teal")
    job = client.generate(
        "p",
        init_image=picture,
        mask_image=PIL.Image.new("L", (16, 16), 255),
        loras=[Lora("ink", 0.5)],
        controls=[Control("edges", picture, 0.25)],
    )
    assert job.image.to_pil().tobytes() == picture.tobytes()  # the fake engine echoes it
    assert job.spec.loras == (Lora("ink", 0.5),)
    assert job.spec.controls == (Control("edges", b"", 0.25),)
    assert client.generate("p", init_image=job.image).image.to_pil().getpixel((0, 0)) == (
        0,
        128,
        128,
    )


def test_submitted_job_can_be_fetched_then_erased(client):
    job_id = client.submit("p").id
    done = client.wait(job_id)
    assert client.read_image(job_id) == done.image
    assert client.cancel_job(job_id).state is JobState.SUCCEEDED
    described = client.get_job(job_id).image
    assert described.size_bytes == len(done.image.data)
    with pytest.raises(ValueError, match="not downloaded"):
        _ = described.data
    client.delete_job(job_id)
    with pytest.raises(errors.JobNotFoundError):
        client.wait(job_id)


def test_listing_crosses_pages_and_filters(client):
    ids = [client.generate("p", user=user).id for user in "ababa"]
    assert [job.id for job in client.list_jobs(page_size=2)] == ids[::-1]
    assert [job.id for job in client.list_jobs(user="b", states="Succeeded")] == [ids[3], ids[1]]
    assert list(client.list_jobs(states=[JobState.FAILED])) == []
    with pytest.raises(errors.InvalidSpecError, match="'done' is not one of queued"):
        list(client.list_jobs(states=["done"]))


def test_estimate_queues_nothing(client):
    assert client.estimate("p", model="slow").finish_in > client.estimate("p").finish_in > 0
    assert list(client.list_jobs()) == []


def test_refusals_carry_their_facts(client):
    with pytest.raises(errors.InvalidSpecError) as invalid:
        client.generate("p", width=990)
    assert invalid.value.field == "width"
    with pytest.raises(errors.ModelNotFoundError):
        client.submit("p", model="none")
    with pytest.raises(errors.WouldMissDeadlineError) as late:
        client.generate("p", model="slow", max_latency=1)
    assert late.value.run_seconds > 1
    first = client.submit("p", model="slow", idempotency_key="k")
    assert client.submit("p", model="slow", idempotency_key="k").id == first.id
    with pytest.raises(errors.IdempotencyConflictError) as conflict:
        client.submit("other", idempotency_key="k")
    assert conflict.value.job_id == first.id
    client.cancel_job(first.id)
    with pytest.raises(errors.ImageNotReadyError) as early:
        client.read_image(first.id)
    assert early.value.state is JobState.CANCELLED


def test_failed_job_raises_an_error_that_carries_it(client):
    with pytest.raises(errors.JobFailedError, match="does not fit") as failed:
        client.generate("[oom]")
    error = pickle.loads(pickle.dumps(failed.value))
    assert (error.reason, error.job.state) == ("OUT_OF_MEMORY", JobState.FAILED)
    with pytest.raises(ValueError, match="is failed and has no image"):
        _ = error.job.image


def test_timeout_cancels_an_attached_job_but_not_one_that_is_waited_for(client):
    with pytest.raises(errors.TimedOutError):
        client.generate("p", model="slow", timeout=1)
    wait_for_state(client, "cancelled")
    job = client.submit("p", model="slow")
    with pytest.raises(errors.TimedOutError):
        client.wait(job.id, timeout=0.2)
    assert client.get_job(job.id).finish_time is None


def test_breaking_out_of_a_bare_loop_cancels_the_job(client):
    stream = client.stream("p", model="slow")
    for _ in stream:
        break
    assert wait_for_state(client, "cancelled").id == stream.job.id


def test_threads_share_a_client_and_each_get_their_own_job(client):
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda seed: client.generate("p", seed=seed), range(24)))
    assert [job.image.seed for job in jobs] == list(range(24))
    assert len({job.image.data for job in jobs}) == 24


def test_another_thread_can_cancel_or_close_a_stream(client):
    with ThreadPoolExecutor(1) as pool:
        with client.stream("p", model="slow") as stream:
            result = pool.submit(stream.result)
            stream.cancel()
            assert isinstance(result.exception(), errors.JobCancelledError)
        with client.stream("p", model="slow", detach=True) as stream:
            result = pool.submit(stream.result)
            wait_for_state(client, "running")
        assert "closed before its job ended" in str(result.exception())


async def test_blocking_client_works_inside_a_running_event_loop(client):
    assert isinstance(list(client.stream("p"))[-1], events.Finished)
    assert next(client.list_jobs()).state == "succeeded"


def test_closed_client_says_so(client):
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.list_models()


def test_ctrl_c_cancels_the_job_though_the_process_lives_on(server, client):
    notebook = f"""
import sys, denoised
client = denoised.Client("{server.url}")
try:
    client.generate("p", model="slow")
except KeyboardInterrupt as kept:
    sys.stdin.read()
    print(client.generate("p").state)
"""
    with subprocess.Popen(
        [sys.executable, "-c", notebook], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        job = wait_for_state(client, "running")
        process.send_signal(signal.SIGINT)
        assert wait_for_state(client, "cancelled").id == job.id
        assert process.communicate()[0] == "succeeded\n"


def test_client_imports_no_optional_or_command_line_package():
    code = "import sys, denoised; print({'PIL', 'torch', 'typer', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
