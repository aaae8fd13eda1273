"""Counts what is alive inside a server."""

import asyncio
import gc
import json
import threading
from concurrent.futures import thread as pools
from pathlib import Path
from typing import NamedTuple

import psutil
from greenlet import greenlet


class Census(NamedTuple):
    tasks: int
    greenlets: int
    threads: int  # Python's, less those of pools, which grow on demand up to a bound
    native_threads: int  # every one, with gRPC's
    open_files: int
    objects: int


def write_census(file: Path) -> None:
    """Call it on the event loop's thread."""
    gc.collect()
    objects, process = gc.get_objects(), psutil.Process()
    census = Census(
        tasks=len(asyncio.all_tasks()),
        # Not isinstance, which would wake every lazy proxy in torch by asking for its __class__.
        greenlets=sum(type(each) is greenlet and each.parent is not None for each in objects),
        threads=sum(each not in pools._threads_queues for each in threading.enumerate()),
        native_threads=process.num_threads(),
        open_files=process.num_fds(),
        objects=len(objects),
    )
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(census))
    partial.replace(file)
