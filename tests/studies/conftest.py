import csv

import pytest
from click.testing import CliRunner

from mxemu.cli import main


@pytest.fixture(autouse=True)
def skip_drawing(request, monkeypatch):
    """Drawing takes most of a small study's time, so only a test that asks for `figures` gets them."""
    if "figures" not in request.fixturenames:
        monkeypatch.setattr("mxemu.studies.plots.rendered", lambda title, grid: {"png": b""})


@pytest.fixture
def figures():
    pass


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def study(folder):
    """Runs `mxemu study` into `folder`. The first argument is split at spaces."""

    def run(words, *more, status=0, output=folder):
        result = CliRunner().invoke(main, ["study", *words.split(), *map(str, more), "-o", str(output)])
        assert result.exit_code == status, (result.output, result.exception)
        return result

    return run


@pytest.fixture
def cell(folder):
    """Reads one number from the one row of the results that has the given values."""

    def read(column, **wanted):
        with open(folder / "results.csv", newline="") as stream:
            rows = list(csv.DictReader(stream))
        (row,) = (row for row in rows if all(row[name] == str(value) for name, value in wanted.items()))
        return float(row[column])

    return read
