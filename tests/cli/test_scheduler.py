"""Verification sets and random-suite chunks are tasks too, and a cluster changes none of their results."""

import json

import pytest
from click.testing import CliRunner

from mxemu.cli import main

pytestmark = pytest.mark.slow


def report_of(words, *more):
    result = CliRunner().invoke(main, [*words.split(), *map(str, more), "--json"])
    assert result.exit_code in (0, 1), (result.output, result.exception)
    return json.loads(result.stdout)


def test_verification_sets(tmp_path, monkeypatch, scheduler):
    monkeypatch.chdir(tmp_path)
    # 1 * 1 + 1 is 2, which the second line gets wrong.
    (tmp_path / "results.txt").write_text("3c00 3c00 3f800000 40000000\n3c00 3c00 3f800000 40000001\n")
    words = "verify results.txt --arch h100 --fmt fp16"
    report = report_of(words, "--scheduler", scheduler)
    assert (report["results"], report["mismatches"]) == (2, 1)
    assert report == report_of(words)


def test_the_suite_chunks_of_refine(tmp_path, scheduler):
    words = "refine --emulate v100 --fmt fp16 --k 2 --cases 1000"
    assert report_of(words, "-o", tmp_path / "dask", "--scheduler", scheduler)["status"] == "fit"
    report_of(words, "-o", tmp_path / "local")
    for name in ("unit.json", "report.json"):
        assert (tmp_path / "dask" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_the_suite_chunks_of_a_capture(tmp_path, monkeypatch, scheduler):
    monkeypatch.chdir(tmp_path)
    report_of("probe --emulate v100 --fmt fp16 --cases 1000 -o captured")
    words = "probe --read captured"
    assert report_of(words, "--scheduler", scheduler) == report_of(words)
