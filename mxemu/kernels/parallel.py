"""Threads for independent tiles. They live for one call, so a fork leaves nothing behind."""

from collections.abc import Callable, Iterable
from threading import Event, Lock, Thread
from typing import TypeVar

from mxemu.tasks import stop_if_abandoned

Task = TypeVar("Task")
Checkpoint = Callable[[], None]


class _Cancelled(Exception):
    """Another thread failed, or the user pressed Ctrl-C."""


def run_all(work: Callable[[Task, Checkpoint], object], tasks: Iterable[Task], threads: int) -> None:
    """Run `work` on every task, on the calling thread and `threads - 1` others.

    `work` calls its second argument now and then, which raises once the call has been abandoned.
    """
    pending, lock, abandoned = iter(tasks), Lock(), Event()
    failures: list[BaseException] = []

    def checkpoint() -> None:
        stop_if_abandoned()
        if abandoned.is_set():
            raise _Cancelled

    def drain() -> None:
        try:
            while True:
                with lock:
                    task = next(pending, None)
                if task is None:
                    return
                work(task, checkpoint)
        except BaseException as failure:
            failures.append(failure)
            abandoned.set()

    others = [Thread(target=drain, name="mxemu") for _ in range(threads - 1)]
    try:
        for thread in others:
            thread.start()
        drain()
        for thread in others:
            thread.join()
    finally:
        abandoned.set()
    if failures:
        raise failures[0]
