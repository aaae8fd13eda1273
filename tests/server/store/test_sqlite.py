import asyncio
import sqlite3
from dataclasses import replace

import pytest

from denoised_server.errors import OperatorError
from denoised_server.store.migrations import MIGRATIONS, migrate
from denoised_server.store.records import Delivery, JobRecord
from denoised_server.store.sqlite import SqliteStore

JOB = JobRecord("job_1", "shop", "ann", 1, 0, 0, "key", b"digest", None, b"queued")
DELIVERY = Delivery(JOB.id, "shop", "http://127.0.0.1/hook", "{}")


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path, min_free_bytes=0)
    await store.insert(JOB, {"input-init": b"pixels"})
    yield store
    await store.close()


async def test_job_is_finished_once_and_only_by_its_latest_attempt(store):
    assert await store.update(replace(JOB, attempt=2))
    stale = replace(JOB, attempt=1, expire_time=9, body=b"stale")
    ended = replace(JOB, attempt=2, expire_time=9, body=b"ended")

    assert not await store.finish(stale, {}, DELIVERY)
    assert await store.next_deliveries(9, []) == []
    assert await store.finish(ended, {"image-0": b"png"}, DELIVERY)
    assert not await store.finish(replace(ended, attempt=3, body=b"again"), {}, DELIVERY)
    assert not await store.update(replace(JOB, attempt=3))
    assert await store.get(JOB.id) == ended
    assert await store.next_deliveries(9, []) == [DELIVERY]
    assert await store.read_file(JOB.id, "image-0") == b"png"
    assert await store.read_file(JOB.id, "input-init") is None


async def test_concurrent_writes_each_get_their_own_answer(store):
    records = [replace(JOB, id=JOB.id if n % 2 else "job_absent") for n in range(50)]

    assert await asyncio.gather(*map(store.update, records)) == [False, True] * 25


async def test_log_segment_replaces_those_after_it_and_a_gap_ends_the_log(store):
    for index in (0, 1, 2, 4):
        await store.write_log(JOB.id, index, b"old %d" % index)
    assert len(await store.read_log(JOB.id)) == 3

    await store.write_log(JOB.id, 1, b"new")
    assert await store.read_log(JOB.id) == (b"old 0", b"new")


async def test_files_that_a_crash_left_without_a_job_are_removed(store, tmp_path):
    await store.write_log("job_orphan", 0, b"log")
    await store.delete_orphans()

    assert [path.name for path in (tmp_path / "files").iterdir()] == [JOB.id]


def test_migrations_keep_data_and_a_failed_one_changes_nothing():
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db)
    db.execute("INSERT INTO deliveries VALUES ('job_1', '', '', '', 0, 0)")
    add_column = "ALTER TABLE deliveries ADD COLUMN extra DEFAULT 7"

    with pytest.raises(sqlite3.Error):
        migrate(db, [*MIGRATIONS, f"{add_column}; SELECT nonsense"])
    migrate(db, [*MIGRATIONS, add_column])
    assert db.execute("SELECT job_id, extra FROM deliveries").fetchall() == [("job_1", 7)]
    with pytest.raises(OperatorError, match="newer denoised"):
        migrate(db)
