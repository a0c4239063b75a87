"""A study of a user's own function, from Python, a notebook and the command line."""

import argparse
import csv
import dataclasses
import functools
import json
import sys
from collections import namedtuple
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from IPython.core.interactiveshell import InteractiveShell

import mxemu
from mxemu.studies.targets import BASELINE

ONE_GPU = {"arch": "h100", "fmt": "fp16"}
SOURCE = """
import numpy as np
import mxemu

START = 0.1

def data(n):
    return np.full(n, START)

def total(unit, n):
    print("chatter")
    if n == 13:
        raise RuntimeError("unlucky <b>")
    x = mxemu.asarray(data(n), None, unit)
    return {"sum": x @ x}
"""


def total(unit, n):
    x = mxemu.asarray(np.full(n, 0.1), None, unit)
    return {"sum": x @ x, "length": len(x)}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(SOURCE)
    return path


def test_the_rows_are_each_gpus_results_and_then_the_baselines(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = mxemu.study(total, arch=["v100", "h100", "mi355x"], fmt=["tf32"], over={"n": np.array([3, 40])})
    pairs = [("hopper", "tf32", "h100"), ("cdna4", "tf32", "mi355x"), (BASELINE, "fp32", "ieee")]
    assert result.rows == [
        {"arch": arch, "fmt": fmt, "n": n, "sum": mxemu.gemm([0.1] * n, [0.1] * n, fmt, gpu), "length": n}
        for arch, fmt, gpu in pairs
        for n in (3, 40)
    ]
    assert result.skipped == ["volta has no instruction for tf32; it takes fp16"]
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_the_folder_has_the_table_the_figure_and_the_evidence(folder, figures):
    result = mxemu.study(total, arch=["v100", "a100"], fmt="tf32", over={"n": [3, 40]}, out=folder)
    with open(folder / "results.csv", newline="") as stream:
        assert [float(row["sum"]) for row in csv.DictReader(stream)] == [row["sum"] for row in result.rows]
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    page = (folder / "report.html").read_text()
    evidence = str(mxemu.unit("a100", "tf32").evidence).splitlines()[0]
    assert all(text in page for text in (evidence, "GEMMul8", "def total(unit, n)", "Skipped: volta"))


def test_changed_copies_of_one_unit_stay_apart():
    units = [mxemu.unit("h100", "fp16").replace(align_bits=bits) for bits in (12, 20)]
    rows = mxemu.study(lambda unit: getattr(unit, "align_bits", 0), arch=units).rows
    assert {row["arch"]: row["value"] for row in rows} == {
        "custom hopper 1": 12,
        "custom hopper 2": 20,
        BASELINE: 0,
    }


@pytest.mark.parametrize("nothing", [None, {"steps": None}, {"status": "diverged"}])
def test_a_point_without_a_number_costs_only_itself(nothing):
    with pytest.warns(UserWarning, match="2 of 4 points failed.*no numbers"):
        result = mxemu.study(lambda unit, n: {"steps": n} if n else nothing, over={"n": [0, 3]}, **ONE_GPU)
    assert [row["steps"] for row in result.rows] == [3, 3]


def test_work_in_place_reaches_neither_the_next_point_nor_the_caller():
    def doubled(unit, x, library):
        x *= 2
        return library.sum(x)

    x = np.ones(3)
    rows = mxemu.study(doubled, over={"x": [x], "library": [np]}, **ONE_GPU).rows
    assert [row["value"] for row in rows] == [6, 6]
    assert x.sum() == 3


def test_any_object_can_be_swept():
    over = {"f": [np.sum, lambda x: -1], "x": [np.ones(99), (1, 2)]}
    rows = mxemu.study(lambda unit, f, x: f(x), over=over, **ONE_GPU).rows
    assert [(row["f"], row["x"], row["value"]) for row in rows[:4]] == [
        ("sum", "x[0]", 99),
        ("sum", "(1, 2)", 3),
        ("f[1]", "x[0]", -1),
        ("f[1]", "(1, 2)", -1),
    ]


@pytest.mark.parametrize(
    ("returned", "columns"),
    [
        (np.float16(0.5), {"value": 0.5}),
        (Fraction(1, 4), {"value": 0.25}),
        (mxemu.asarray(np.ones((1, 1)), "fp16", "h100"), {"value": 1.0}),
        (namedtuple("Pair", "ok note")(np.True_, "fine"), {"ok": 1, "note": "fine"}),
        ({"n": 1, "error": np.inf, "steps": None}, {"error": np.inf, "steps": None}),
    ],
)
def test_what_a_function_may_return(folder, returned, columns):
    for _ in ("measured", "read back"):
        result = mxemu.study(lambda unit, n: returned, over={"n": 1}, out=folder, **ONE_GPU)
        assert result.rows[0] == {"arch": "hopper", "fmt": "fp16", "n": 1, **columns}
    assert result.resumed == 2


@pytest.mark.parametrize(
    "returned", [None, "text", {}, {"a": "text"}, (1, 2), np.ones(3), 1j, {"fmt": 1, "x": 1}]
)
def test_a_function_that_returns_no_numbers_overwrites_nothing(folder, returned):
    mxemu.study(lambda unit: 1, out=folder, **ONE_GPU)
    before = contents(folder)
    with pytest.raises(mxemu.MxemuError, match="must return a real number"):
        mxemu.study(lambda unit: returned, out=folder, force=True, **ONE_GPU)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("total", {}, "needs a function"),
        (total, {}, "missing a required argument: 'n'"),
        (total, {"over": {"n": [1], "m": [1]}}, "unexpected keyword argument 'm'"),
        (total, {"over": {"n": []}}, "no values for n"),
        (total, {"over": [1, 2]}, "over is a dict"),
        (lambda unit, fmt: 1, {"over": {"fmt": [1]}}, "another name"),
        (lambda unit: 1, {"progress": 3}, "progress is a function"),
        (lambda unit: 1 / 0, {}, "every point failed.*ZeroDivisionError.*line"),
    ],
)
def test_bad_calls_get_one_error_and_no_folder(folder, function, options, message):
    with pytest.raises(mxemu.MxemuError, match=message):
        mxemu.study(function, out=folder, **ONE_GPU, **options)
    assert not folder.exists()


def test_a_point_that_raises_is_reported_and_tried_again_next_time(folder, tmp_path):
    calls, obstacle = [], tmp_path / "hopper-2"
    obstacle.touch()

    def fragile(unit, n):
        calls.append((unit.arch, n))
        if (tmp_path / f"{unit.arch}-{n}").exists():
            sys.exit("no <luck>")
        return {"even": n} if n % 2 == 0 else {"odd": n}

    with pytest.warns(UserWarning, match="1 of 4 points failed.*no <luck>"):
        result = mxemu.study(fragile, over={"n": [1, 2]}, out=folder, **ONE_GPU)
    assert [(row["odd"], row["even"]) for row in result.rows] == [(1, None), (1, None), (None, 2)]
    assert [(failure["arch"], failure["n"]) for failure in result.failures] == [("hopper", 2)]
    assert "SystemExit: no &lt;luck&gt;" in (folder / "report.html").read_text()

    calls.clear()
    obstacle.unlink()
    steps = []
    result = mxemu.study(
        fragile, over={"n": [1, 2]}, out=folder, progress=lambda *x: steps.append(x), **ONE_GPU
    )
    assert (calls, steps, result.failures, len(result.rows)) == ([("hopper", 2)], [(3, 4), (4, 4)], [], 4)


def test_points_run_one_at_a_time_so_that_a_global_seed_holds():
    def noisy(unit, trial):
        np.random.seed(0)  # noqa: NPY002
        return sum(total(unit, 9)["length"] * np.random.rand() for _ in range(20))  # noqa: NPY002

    assert len({row["value"] for row in mxemu.study(noisy, over={"trial": range(4)}, **ONE_GPU).rows}) == 1


def test_a_lambda_resumes_whatever_else_is_in_the_call(folder):
    assert mxemu.study(lambda unit: 1, out=folder, force=True, **ONE_GPU).resumed == 0
    assert mxemu.study(lambda unit: 1, out=folder, **ONE_GPU).resumed == 2


def scaled(factor):
    return lambda unit: sum(factor.sum() for _ in range(2))


@pytest.mark.parametrize(
    "pair",
    [
        (lambda unit: 1, lambda unit: 2),
        (scaled(np.zeros(9999)), scaled(np.eye(1, 9999, 5000)[0])),
        (functools.partial(total, n=1), functools.partial(total, n=2)),
    ],
    ids=["on one line", "closure", "partial"],
)
def test_two_functions_with_one_text_never_share_results(folder, pair):
    first, second = pair
    mxemu.study(first, out=folder, **ONE_GPU)
    assert mxemu.study(first, out=folder, **ONE_GPU).resumed == 2
    with pytest.raises(mxemu.MxemuError, match="function has changed"):
        mxemu.study(second, out=folder, **ONE_GPU)


@dataclasses.dataclass
class Settings:
    tolerance: float


def holding_itself(entries):
    entries.append(entries)
    return entries


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"solver": {"tolerance": x}},
        lambda x: [1, x],
        lambda x: {x},
        lambda x: Settings(x),
        lambda x: argparse.Namespace(tolerance=x),
        lambda x: Path(f"matrix{x}.mtx"),
        lambda x: (np.float16, np.float32)[x - 1],
        lambda x: scipy.sparse.eye(9999, k=x, format="csr"),
        lambda x: torch.eye(99, dtype=torch.bfloat16, requires_grad=True).roll(x),
        lambda x: {"solver": (scipy.sparse.linalg.cg, scipy.sparse.linalg.gmres)[x - 1]},
        lambda x: holding_itself([x]),
    ],
    ids=[
        "dict",
        "list",
        "set",
        "dataclass",
        "namespace",
        "path",
        "type",
        "sparse",
        "tensor",
        "functions",
        "cycle",
    ],
)
def test_other_data_from_outside_never_share_results(folder, make):
    def run(settings):
        return mxemu.study(lambda unit: len(repr(settings)), out=folder, **ONE_GPU)

    run(make(1))
    assert run(make(1)).resumed == 2
    with pytest.raises(mxemu.MxemuError, match="function has changed"):
        run(make(2))


def test_a_log_or_a_cache_that_the_function_fills_does_not_stop_a_resume(folder):
    log, cache, counter = {"calls": []}, {}, argparse.Namespace(calls=0)

    @torch.no_grad()
    def busy(unit):
        log["calls"].append(unit.arch)
        cache[unit.arch] = 1
        counter.calls += 1
        return len(cache)

    assert [mxemu.study(busy, out=folder, **ONE_GPU).resumed for _ in range(2)] == [0, 2]


def test_swept_objects_with_the_same_labels_never_share_results(folder):
    def run(x):
        return mxemu.study(lambda unit, x: x.sum(), over={"x": [x]}, out=folder, **ONE_GPU)

    run(np.zeros(99))
    with pytest.raises(mxemu.MxemuError, match="swept values have changed"):
        run(np.ones(99))


def test_a_function_with_no_source_starts_afresh(folder):
    for value in (1, 2):
        result = mxemu.study(eval(f"lambda unit: {value}"), out=folder, **ONE_GPU)
        assert (result.resumed, result.rows[0]["value"]) == (0, value)


@pytest.mark.slow
def test_a_notebook_resumes_and_shows_a_table_and_a_figure(tmp_path, monkeypatch, figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # The shell puts its own module in this one's place.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell()
    shell.run_cell("import mxemu")
    cell = (
        "r = mxemu.study(lambda unit, n: {'<i>': n / 8}, arch='h100', fmt='fp16', over={'n': [3]}, out='o')"
    )
    for resumed in (0, 2):
        shell.run_cell(cell, store_history=True).raise_error()
        assert shell.user_ns["r"].resumed == resumed
    page = shell.display_formatter.formatters["text/html"]
    page.enabled = True
    assert all(text in page(shell.user_ns["r"]) for text in ("<table>", "0.375", "&lt;i&gt;", "image/png"))


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    mxemu.study(lambda unit: 1, **ONE_GPU)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("over", "layout"),
    [
        ({}, [("", "fmt", "names")]),
        ({"kind": ["a", "b"]}, [("kind=a", "fmt", "names"), ("kind=b", "fmt", "names")]),
        ({"kind": ["a", "b"], "n": [1, 10, 100]}, [("fp16", "n", "log")]),
        ({"n": range(1, 20), "seed": range(5)}, [("fp16", "n", "linear")]),
    ],
)
def test_the_figure_follows_the_sweep(over, layout):
    result = mxemu.study(lambda unit, **values: {"error": 1, "note": "text"}, over=over, **ONE_GPU)
    panels = [panel for row in result.study.panels(result.rows) for panel in row]
    assert [(panel.title, panel.x, panel.x_scale) for panel in panels] == layout
    assert len(result.figure().axes) == len(layout)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "over", [{"$\\x{$": ["=$\\y{$", "b"]}, {"$\\x{$": [-1, 0, 1e9], "k": ["$\\z{$", None]}]
)
def test_users_text_stays_text_and_any_numbers_are_drawn(folder, figures, over):
    def odd(unit, **values):
        return {"=$\\w{$<script>": -1e-9 if unit.arch == "ieee" else 5, "lost": np.nan, "zero": 0}

    mxemu.study(odd, over=over, out=folder, **ONE_GPU)
    assert "<script>" not in (folder / "report.html").read_text()
    with open(folder / "results.csv", newline="") as stream:
        assert not any(cell.startswith("=") for row in csv.reader(stream) for cell in row)


def test_the_command_gives_the_calls_rows_and_reports_failures(study, script):
    result = study("", f"{script}:total", "--arch", "h100", "--fmt", "fp16", "--over", "n=3, 13", "--json")
    report = json.loads(result.stdout)
    expected = mxemu.study(total, over={"n": 3}, **ONE_GPU).rows
    assert [row["sum"] for row in report["summary"]] == [row["sum"] for row in expected]
    assert report["failures"][0]["exception"] == "RuntimeError: unlucky <b> (line 13)"
    assert result.stderr.count("Failed:") == 2


def test_the_command_reads_swept_values_as_python_would(study, script):
    script.write_text("def kinds(unit, x):\n    return {'one': 1, 'kind': type(x).__name__}")
    words = "--arch h100 --fmt fp16 --over x=2,1e-3 --over x=None,True,lu --json"
    summary = json.loads(study("", f"{script}:kinds", *words.split()).stdout)["summary"]
    assert [row["kind"] for row in summary[:5]] == ["int", "float", "NoneType", "bool", "str"]


@pytest.mark.parametrize(
    ("old", "new", "resumes"),
    [
        ("START = 0.1", "# A note.\nUNUSED = 1\nSTART = 0.1", True),
        ("x @ x", "x @ -x", False),
        ("START = 0.1", "START = 0.2", False),
        ("np.full(n, START)", "np.full(n, -START)", False),
    ],
)
def test_an_edit_that_can_change_the_results_needs_force(study, folder, script, old, new, resumes):
    words = [f"{script}:total", "--arch", "h100", "--fmt", "fp16", "--over", "n=3"]
    study("", *words)
    before = contents(folder)
    script.write_text(SOURCE.replace(old, new))
    output = study("", *words, status=0 if resumes else 2).output
    assert ("2 of them from an earlier run" if resumes else "function has changed") in output
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.py:totl", "near: total"),
        ("mine.py:START", "needs a function"),
        ("mine.py", "as in polar.py:polar"),
        ("gone.py:total", "gone.py: No such file"),
        ("broken.py:total", "broken.py cannot be loaded: SyntaxError"),
        ("mine.py:total --over n", "not like n=64,256"),
        ("mine.py:total --over n=1,,2", "not like n=64,256"),
    ],
)
def test_bad_usage_is_one_message_and_no_folder(study, folder, script, monkeypatch, words, message):
    monkeypatch.chdir(script.parent)
    script.with_name("broken.py").write_text("def total(:")
    assert message in study(words, status=2).stderr
    assert not folder.exists()


@pytest.mark.slow
def test_a_cluster_and_threads_change_nothing(study, folder, script, tmp_path, scheduler):
    words = [f"{script}:total", "--arch", "h100,mi355x", "--fmt", "tf32", "--over", "n=3,13,40"]
    study("", *words, "--workers", 3)
    study("", *words, "--scheduler", scheduler, output=tmp_path / "dask")
    assert contents(tmp_path / "dask") == contents(folder)
    assert mxemu.study(lambda unit: unit.step, scheduler=scheduler, **ONE_GPU).rows[0]["value"] == 16
