"""Independent tasks, on this machine's threads or on a Dask cluster.

    with open_executor(scheduler, workers=workers) as executor:
        for task, result in run_tasks(function, tasks, executor=executor):
            ...

A task's result must depend on the task alone, since a cluster runs it again when a worker dies. For a
cluster, the function, the task and the result must pickle, and any path must be absolute and shared.
Local tasks are threads of one process: they start at once and share compiled kernels, which release the GIL.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from threading import Event, local
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

import mxemu
from mxemu.errors import InputError, MxemuError, import_extra, is_integer

Task = TypeVar("Task")
Result = TypeVar("Result")
Progress = Callable[[float, float], None]
"""Is called with (done, total)."""

_CONNECT_SECONDS = 10


class ClusterError(MxemuError, RuntimeError):
    """A Dask cluster cannot be reached, or cannot finish a task."""


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _TaskThread(local):
    abandoned: tuple[Event, ...] = ()
    """The flag of this thread's pool, and those of any pools that it works for."""
    modules = 0
    """How many were loaded when this thread last limited the libraries' threads."""


_THREAD = _TaskThread()


def stop_if_abandoned() -> None:
    """End a local task whose executor has closed. Python waits for threads at exit, even after Ctrl-C."""
    for flag in _THREAD.abandoned:
        if flag.is_set():
            raise CancelledError


class _LocalPool(ThreadPoolExecutor):
    """Threads in which `stop_if_abandoned` raises once the pool, or the task that made it, is abandoned."""

    def __init__(self, workers: int, name: str) -> None:
        self.workers, self._abandoned = workers, Event()
        flags = (*_THREAD.abandoned, self._abandoned)
        super().__init__(workers, name, partial(setattr, _THREAD, "abandoned", flags))

    def abandon(self, *, wait: bool) -> None:
        self._abandoned.set()
        self.shutdown(wait, cancel_futures=True)


def run_all(work: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
    """Run `work` on each tile of a product. The threads end with the call, so a fork inherits none.

    `work` calls `stop_if_abandoned` now and then, so that Ctrl-C stops it.
    """
    if threads == 1:
        for task in tasks:
            work(task)
        return
    pool = _LocalPool(threads, "mxemu")
    try:
        for future in as_completed([pool.submit(work, task) for task in tasks]):
            future.result()
    finally:
        pool.abandon(wait=True)


class _Cluster(Executor):
    def __init__(self, client: Any) -> None:
        self._client = client
        self._executor = client.get_executor(pure=False)

    @property
    def workers(self) -> int:
        """Asked anew each time, since a cluster can grow."""
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> "Future[Result]":
        # Dask would rebuild any tuple or dataclass among the arguments, looking for tasks of its own.
        future: Future[Result] = self._executor.submit(partial(fn, *args, **kwargs))
        return future


@contextmanager
def open_executor(scheduler: str | None = None, *, workers: int | None = None) -> Iterator[Executor]:
    """`workers` threads here (by default one per CPU), or the Dask cluster at a scheduler's address."""
    if workers is not None and (not is_integer(workers) or workers < 1):
        raise InputError(f"workers must be a positive integer, not {workers!r}")
    if scheduler is None:
        pool = _LocalPool(int(workers or available_cpus()), "mxemu-task")
        try:
            yield pool
        finally:
            pool.abandon(wait=False)
    elif workers is not None:
        raise InputError("give a scheduler or a number of workers, not both: a cluster has its own workers")
    else:
        with _connect(scheduler) as client:
            _check_workers(client, scheduler)
            yield _Cluster(client)


def _connect(address: str) -> Any:
    distributed = import_extra("distributed", "dask")
    if not address.strip():
        raise InputError("the scheduler's address is empty; it looks like tcp://HOST:8786")
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"{address!r} is not a Dask address such as tcp://HOST:8786: {error}") from error
    except OSError as error:
        raise ClusterError(f"no Dask scheduler answers at {address}: {error}") from error


def _installed_version() -> str:
    return mxemu.__version__


def _check_workers(client: Any, address: str) -> None:
    versions = client.run(_installed_version, on_error="return")
    if not versions:
        warnings.warn(f"the cluster at {address} has no workers yet; waiting for one", stacklevel=4)
    for worker, version in versions.items():
        if version != mxemu.__version__:
            found = f"has mxemu {version}" if isinstance(version, str) else f"cannot load mxemu ({version})"
            raise ClusterError(f"worker {worker} {found}; install mxemu {mxemu.__version__} on every worker")


def run_tasks(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    *,
    executor: Executor | None = None,
    ordered: bool = False,
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, as results arrive or, if `ordered`, in the order of the tasks.

    Tasks are drawn lazily, and at most two for each worker are held at a time.
    Each runs under `single_threaded`. A task's exception is raised here, and stops the rest.
    """
    if executor is None:
        with open_executor() as threads:
            yield from run_tasks(function, tasks, executor=threads, ordered=ordered)
        return

    waiting = iter(tasks)
    running: dict[Future[Result], Task] = {}
    try:
        with single_threaded():
            while True:
                limit = 2 * (getattr(executor, "workers", None) or available_cpus())
                for task in islice(waiting, max(limit - len(running), 0)):
                    running[executor.submit(_run_pinned, function, task)] = task
                if not running:
                    return
                awaited = list(islice(running, 1 if ordered else None))
                finished = wait(awaited, return_when=FIRST_COMPLETED).done
                for future in [future for future in running if future in finished]:
                    yield running.pop(future), _result_of(future)
    finally:
        # A cluster drops a client's tasks when the client leaves.
        if not isinstance(executor, _Cluster):
            for future in running:
                future.cancel()


def _result_of(future: "Future[Result]") -> Result:
    distributed = sys.modules.get("distributed")
    killed = distributed.KilledWorker if distributed else ()
    try:
        return future.result()
    except CancelledError as error:
        stop_if_abandoned()  # The caller may itself be a task, which took its own tasks with it.
        raise ClusterError("a task was cancelled; the scheduler may have stopped") from error
    except killed as error:
        raise ClusterError("one task killed every worker that tried it; they may lack memory") from error


def _run_pinned(function: Callable[[Task], Result], task: Task) -> Result:
    # OpenMP counts threads for each calling thread, and a cluster's worker is another process. Neither is
    # restored, since other tasks may be running. Only an import can add a library, and the search is slow.
    if _THREAD.modules != len(sys.modules):
        _THREAD.modules = len(sys.modules)
        _set_torch_threads(1)
        threadpool_limits(1)
    return function(task)


def _set_torch_threads(count: int) -> int:
    """Returns the count before. A torch that is absent, or still being imported, is left alone."""
    if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "set_num_threads"):
        return count
    before: int = torch.get_num_threads()
    torch.set_num_threads(count)
    return before


@contextmanager
def single_threaded() -> Iterator[None]:
    """BLAS, OpenMP and torch on one thread each, because their bits depend on the count.

    It covers the libraries loaded so far: a task that imports another enters it again afterwards.
    """
    with ExitStack() as restore:
        restore.callback(_set_torch_threads, _set_torch_threads(1))
        with threadpool_limits(1):
            yield
