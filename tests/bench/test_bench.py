"""The benchmark runs and reports every row. Its figures are for people, not for tests."""

import json
import sys
import types

import pytest
from click.testing import CliRunner

import mxemu
from mxemu.bench import peers, timing
from mxemu.bench.run import TABLES
from mxemu.cli import main


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--size", "16", "--repeats", "1", *arguments])


@pytest.mark.slow
def test_every_table_has_its_rows():
    tables = json.loads(bench("--json").stdout)["tables"]
    assert list(tables) == list(TABLES)
    assert {row["at_most"] for row in tables["rules"]} in (
        {2, 5, 8, 10, 11, 13, 14, 24},
        {2, 4, 5, 6, 8, 10, 11, 14, 20},
    )
    assert [row["at_most"] for row in (*tables["sparse"], *tables["trees"])] == [1.4] * 4 + [40] * 2
    assert [row["at_most"] for row in tables["data"]] == [1.5, 1.5, 1.5, 200, 1.5, *[None] * 4]
    assert [row["at_most"] for row in tables["shapes"]] == [20, 20, 20, 10, 30] * 2
    assert [row["work"] for row in tables["ladder"]][:3] == ["reference", "general kernel", "SIMD"]
    assert all(row["value"] > 0 for name in ("rules", "scaling", "process") for row in tables[name])


def test_the_best_time_of_each_call_counts(monkeypatch):
    clock = iter([0, 9, 0, 4, 0, 6, 0, 2, 0, 8, 0, 3])
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    assert timing.time_ratio(list, list, repeats=2) == 6 / 2


@pytest.mark.parametrize(("hopper", "status"), [("h100", 0), ("v100", 1)])
def test_a_peer_that_disagrees_is_reported(monkeypatch, hopper, status):
    def instruction(arch, _):
        unit = mxemu.unit("h100" if arch == "Hopper" else arch, "bf16")
        unit = unit.with_rule(mxemu.unit(hopper, "fp16").rule) if arch == "Hopper" else unit
        return lambda a, b, c: mxemu.mfma(a, b, c, None, unit)

    stand_in = types.SimpleNamespace(MMA=instruction, MFMA=instruction)
    for name in ("mmasim", "mmasim.amd", "mmasim.nv_ptx"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setattr(peers, "find_spec", sys.modules.get)
    result = bench("ladder")
    assert peers.CHECK.format("mmasim") in result.stdout
    assert (result.exit_code, "missed" in result.stdout) == (status, bool(status))
