import os
import socket
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mxemu
from mxemu.errors import InputError
from mxemu.tasks import ClusterError, open_executor, run_all, run_tasks, stop_if_abandoned


def blas_threads(_=None):
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_each_task_comes_back_with_its_own_result():
    assert dict(run_tasks(abs, range(0, -50, -1))) == {-n: n for n in range(50)}


def test_any_executor_serves():
    with ThreadPoolExecutor(3) as executor:
        assert dict(run_tasks(str, range(9), executor=executor)) == {n: str(n) for n in range(9)}


def test_results_come_as_they_arrive():
    seen = threading.Event()
    with open_executor(workers=2) as executor:
        results = run_tasks(lambda task: task or seen.wait(30), [0, 1], executor=executor)
        assert next(results) == (1, 1)
        seen.set()
        assert next(results) == (0, True)


def test_ordered_results_wait_for_a_slow_task():
    overtaken = threading.Event()

    def work(task):
        return overtaken.wait(30) if task == 0 else task < 2 or overtaken.set()

    with open_executor(workers=2) as executor:
        assert [task for task, _ in run_tasks(work, range(6), executor=executor, ordered=True)] == [*range(6)]


def test_tasks_are_drawn_lazily():
    tasks = count()
    with open_executor(workers=2) as executor:
        list(islice(run_tasks(str, tasks, executor=executor), 5))
    assert next(tasks) <= 5 + 4


def test_a_failure_is_raised_and_stops_the_rest():
    tasks = count()
    with pytest.raises(ZeroDivisionError), open_executor(workers=1) as executor:
        list(run_tasks(lambda task: 1 / (task - 3), tasks, executor=executor))
    assert next(tasks) < 10


def test_a_running_task_stops_at_its_next_product_once_its_executor_closes():
    started, closed = threading.Event(), threading.Event()

    def work():
        mxemu.mfma([[1]], [[1]], None, "fp16", "h100")
        started.set()
        closed.wait(300)
        mxemu.mfma([[1]], [[1]], None, "fp16", "h100")

    with open_executor(workers=1) as executor:
        future = executor.submit(work)
        assert started.wait(300)
    closed.set()
    assert isinstance(future.exception(300), CancelledError)


def test_an_abandoned_task_takes_the_threads_of_its_product_with_it():
    started, closed = threading.Event(), threading.Event()

    def tile(_):
        started.set()
        closed.wait(300)
        stop_if_abandoned()

    with open_executor(workers=1) as executor:
        future = executor.submit(run_all, tile, range(2), 2)
        assert started.wait(300)
    closed.set()
    assert isinstance(future.exception(300), CancelledError)


def test_blas_has_one_thread_in_a_task_and_its_own_count_afterwards():
    np.ones((2, 2)) @ np.ones((2, 2))
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        assert [threads for _, threads in run_tasks(blas_threads, range(6))] == [{1}] * 6
        assert blas_threads() == before == {2}


def test_torch_has_one_thread_in_a_task():
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert {threads for _, threads in run_tasks(lambda _: torch.get_num_threads(), range(6))} == {1}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 0}, "positive integer"),
        ({"workers": True}, "positive integer"),
        ({"scheduler": " "}, "address is empty"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(InputError, match=message), open_executor(**arguments):
        pass


@pytest.mark.slow
def test_a_cluster_takes_no_number_of_workers(cluster):
    with pytest.raises(InputError, match="not both"), open_executor(cluster.scheduler_address, workers=2):
        pass


@pytest.mark.slow
def test_a_cluster_runs_tasks_in_other_processes(cluster):
    with open_executor(cluster.scheduler_address) as executor:
        results = dict(run_tasks(lambda task: (task, os.getpid()), [(len, "ab"), (1, 2)], executor=executor))
    assert all(task == echo and pid != os.getpid() for task, (echo, pid) in results.items())
    assert len(results) == 2


@pytest.mark.slow
def test_a_cluster_passes_on_a_tasks_error(cluster):
    with pytest.raises(InputError, match="unknown GPU"), open_executor(cluster.scheduler_address) as executor:
        list(run_tasks(mxemu.unit, ["voodoo"], executor=executor))


@pytest.mark.slow
def test_workers_with_another_version_are_refused(cluster, monkeypatch):
    monkeypatch.setattr(mxemu, "__version__", "99.0")
    with pytest.raises(ClusterError, match=r"install mxemu 99\.0"), open_executor(cluster.scheduler_address):
        pass


def test_an_address_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr("mxemu.tasks._CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"answers at {address}"), open_executor(address):
            pass
