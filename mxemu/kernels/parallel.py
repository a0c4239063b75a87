"""Threads for independent tiles. They live for one call, so a fork leaves nothing behind."""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from threading import Event
from typing import TypeVar

from mxemu.tasks import stop_if_abandoned

Task = TypeVar("Task")
Checkpoint = Callable[[], None]

# How long the caller waits before it looks whether its own task has been abandoned.
_PATIENCE = 0.1


def run_all(work: Callable[[Task, Checkpoint], object], tasks: Iterable[Task], threads: int) -> None:
    """Run `work` on every task. It calls its second argument now and then, which raises to stop it."""
    if threads == 1:
        for task in tasks:
            work(task, stop_if_abandoned)
        return
    ended = Event()

    def checkpoint() -> None:
        if ended.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(threads, "mxemu")
    try:
        for future in [pool.submit(work, task, checkpoint) for task in tasks]:
            while wait([future], _PATIENCE).not_done:
                stop_if_abandoned()
            future.result()
            stop_if_abandoned()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
