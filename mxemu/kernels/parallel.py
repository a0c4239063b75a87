"""Threads for independent tiles. They live for one call, so a fork leaves nothing behind."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import TypeVar

from mxemu.tasks import LocalPool, stop_if_abandoned

Task = TypeVar("Task")

# How long the caller waits before it looks whether its own task has been abandoned.
_PATIENCE = 0.1


def run_all(work: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
    """Run `work` on every task. It calls `stop_if_abandoned` now and then, so that Ctrl-C stops it."""
    if threads == 1:
        for task in tasks:
            work(task)
        return
    pool = LocalPool(threads, "mxemu")
    try:
        pending = {pool.submit(work, task) for task in tasks}
        while pending:
            done, pending = wait(pending, _PATIENCE, FIRST_EXCEPTION)
            for future in done:
                future.result()
            stop_if_abandoned()
    finally:
        pool.abandoned.set()
        pool.shutdown(cancel_futures=True)
