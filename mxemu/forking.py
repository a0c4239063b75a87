"""A fork waits while another thread is importing or compiling for mxemu.

The child has only the thread that forked, so it would wait for ever on a lock that any other one held.
"""

from __future__ import annotations

import _imp

# Fork hooks run latest first. Theirs take locks that an import needs, so they must be older than ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack

_PATIENCE_SECONDS = 120
_OURS = ("mxemu", "lazy_loader")
_LOCKS: list[threading.RLock] = []
_HELD: dict[int, ExitStack] = {}


def fork_safe(lock: threading.RLock) -> threading.RLock:
    """Make every fork wait for this lock."""
    _LOCKS.append(lock)
    return lock


def _calls_in_other_threads() -> list[bool]:
    """For each other thread that is inside mxemu, whether it may hold one of Python's own locks for it."""
    calls = []
    for thread, top in sys._current_frames().items():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
        ours = [depth for depth, package in enumerate(packages) if package in _OURS]
        if ours and thread != threading.get_ident():
            # Up to Python 3.11, a cached_property has a lock too.
            inner = {(packages[depth], frames[depth].f_code.co_name) for depth in range(ours[-1])}
            calls.append(
                ("functools", "__get__") in inner or any(name == "_find_and_load" for _, name in inner)
            )
    return calls


def _before_fork() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            for lock in (locks := [*_LOCKS]):
                held.enter_context(lock)
            if _calls_in_other_threads():
                # No import can begin from here on.
                _imp.acquire_lock()
                held.callback(_imp.release_lock)
            if (locks == _LOCKS and not any(_calls_in_other_threads())) or time.monotonic() > deadline:
                _HELD[threading.get_ident()] = held.pop_all()
                return
        time.sleep(0.005)


def _after_fork() -> None:
    _HELD.pop(threading.get_ident(), ExitStack()).close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
