"""PyTorch's modes hold for one thread. This notices the threads that a context would miss."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

_have_entered: WeakSet[threading.Thread] = WeakSet()


@contextmanager
def watching_threads(missed: Callable[[], None]) -> Iterator[None]:
    """At the end, call `missed` for each thread that started meanwhile and entered no context of its own."""
    _have_entered.add(threading.current_thread())
    # The hook is global, so only the main thread can set it and restore it in order.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    started: list[threading.Thread] = []
    previous = threading.getprofile()

    def on_start(frame: Any, event: Any, argument: Any) -> None:
        started.append(threading.current_thread())
        sys.setprofile(previous)
        if previous:
            previous(frame, event, argument)

    threading.setprofile(on_start)
    try:
        yield
    finally:
        threading.setprofile(previous)
    for thread in started:
        # Daemons are the likes of progress bars and data loaders; the kernels' own threads are named.
        if not (thread.daemon or thread.name.startswith("mxemu") or thread in _have_entered):
            missed()
