"""Queues that several processes share, each of which hands out an item once."""

import contextlib
import os
import random
import sqlite3
from functools import partial

from torch.utils.data import get_worker_info

from tests._ray.read.datasets import Stream

ITEMS = 200


def from_a_database(folder):
    """Fills a queue, and returns a function that yields its items until there are none."""
    with contextlib.closing(sqlite3.connect(folder / "queue.db")) as database, database:
        database.execute("CREATE TABLE items (n INTEGER PRIMARY KEY)")
        database.executemany("INSERT INTO items VALUES (?)", [(n,) for n in range(ITEMS)])
    return partial(_deleted_rows, folder / "queue.db")


def _deleted_rows(path):
    take = "DELETE FROM items WHERE n = (SELECT min(n) FROM items) RETURNING n"
    with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        while rows := database.execute(take).fetchall():
            yield rows[0][0]


def from_a_folder(folder):
    """As `from_a_database`. A reader claims a file of ten items by removing it."""
    (folder / "todo").mkdir()
    for start in range(0, ITEMS, 10):
        (folder / "todo" / str(start)).touch()
    return partial(_claimed_files, folder / "todo")


def _claimed_files(folder):
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            (folder / name).unlink()
            yield from range(int(name), int(name) + 10)


def rows(items):
    return ({"n": n, "noise": random.random()} for n in items())


def as_a_generator(items):
    return lambda shard_index, num_shards: rows(items), {}


def as_a_list(items):
    return lambda shard_index, num_shards: list(rows(items)), {}


def as_a_worker(items):
    def tagged():
        worker = get_worker_info()
        return ({**row, "worker": worker.id if worker else 0} for row in rows(items))

    return lambda: Stream(tagged), {"sharding": "worker_info"}


def as_any_worker(items):
    return lambda: Stream(lambda: rows(items)), {"sharding": "worker_info"}


READERS = [as_a_generator, as_a_list, as_a_worker, as_any_worker]
