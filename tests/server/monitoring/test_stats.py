"""Each bottleneck is caused, and must be named."""

import json
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from denoised.v1 import admin_pb2
from tests.support.rpc import refused
from tests.support.server import wait_until


def diagnosed(rpc, bottleneck):
    return wait_until(lambda: (stats := rpc.stats()).bottleneck == bottleneck and stats)


def test_idle_server_has_no_bottleneck_and_shows_what_it_has_done(serve):
    _, rpc = serve()
    rpc.run(priority="background")
    stats = diagnosed(rpc, admin_pb2.BOTTLENECK_NONE)

    assert [(one.name, one.share) for one in stats.classes] == [
        ("premium", 0),
        ("standard", 0),
        ("background", 1),
    ]
    assert stats.finished_per_second * stats.window.ToTimedelta().total_seconds() == pytest.approx(
        1, rel=0.01
    )
    assert stats.latency_p50 == stats.latency_p99 == stats.classes[2].latency_p50
    assert not stats.classes[0].HasField("latency_p50")
    assert list(stats.devices[0].models) == ["fake"]


def test_full_devices_are_named(serve):
    _, rpc = serve("fake:step=0.05", config="scheduler.max_batch_size = 1")
    first, *_ = [rpc.submit(steps=400) for _ in range(3)]
    stats = diagnosed(rpc, admin_pb2.BOTTLENECK_DEVICES_FULL)

    assert "2 jobs wait" in stats.diagnosis
    assert [member.job_id for member in stats.devices[0].batch] == [first.id]
    assert (stats.classes[1].queued, stats.classes[1].running) == (2, 1)
    assert stats.backlog.seconds >= 2 * 400 * 0.05 - 1


def test_model_swapping_is_named(serve):
    config = (
        'memory.device = 1500\nmodels.a.source = "fake:load=1"\nmodels.b.source = "fake:load=1"'
    )
    _, rpc = serve(None, config=config)
    for model in "abab":
        rpc.run(model=model)

    assert "Models are swapping" in rpc.stats().diagnosis


def test_slow_storage_is_named(serve):
    server, rpc = serve()
    with (
        closing(sqlite3.connect(server.data_dir / "jobs.sqlite")) as db,
        ThreadPoolExecutor() as threads,
    ):
        db.execute("BEGIN IMMEDIATE")
        threads.submit(rpc.submit)
        assert "Storage is" in diagnosed(rpc, admin_pb2.BOTTLENECK_STORAGE).diagnosis
        db.rollback()


def test_full_disk_is_named(serve):
    _, rpc = serve(config='min_free_bytes = "900PB"')
    with refused("STORE_UNAVAILABLE"):
        rpc.submit()

    assert "the disk is nearly full" in rpc.stats().diagnosis


def test_event_loop_that_is_starved_of_cpu_is_named(serve):
    server, rpc = serve()
    # As a container's CPU limit does.
    for _ in range(5):
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(0.6)
        server.process.send_signal(signal.SIGCONT)
        stats = rpc.stats()

    assert stats.bottleneck == admin_pb2.BOTTLENECK_EVENT_LOOP
    assert "ms late" in stats.diagnosis


def test_timings_add_up_and_json_logs_have_a_line_per_job_and_per_batch(serve):
    config = 'log_format = "json"\nlog_level = "debug"\nlog_prompts = true'
    server, rpc = serve("fake:step=0.02", config=config + "\nscheduler.max_batch_size = 1")
    prompt = 'two\nlines \x1b[31m"'
    slow = rpc.submit(steps=50, prompt=prompt)
    rpc.wait_for_step(slow, 1)
    rpc.run(priority="premium")
    job = rpc.wait(slow)
    server.wait_for_log("job ended", 2)

    laps = ("queued", "loading", "encoding", "denoising", "paused", "decoding")
    total = sum(getattr(job.timings, lap).ToMicroseconds() for lap in laps)
    wall = job.finish_time.ToMicroseconds() - job.create_time.ToMicroseconds()
    assert total == pytest.approx(wall, abs=20)
    assert job.timings.paused.ToMicroseconds() > 0
    lines = [json.loads(line) for line in server.log().splitlines()]
    (line,) = [line for line in lines if line.get("job") == job.id]
    assert (line["state"], line["class"], line["prompt"]) == ("succeeded", "standard", prompt)
    assert any(f"preempts {job.id}" in line.get("why", "") for line in lines)
