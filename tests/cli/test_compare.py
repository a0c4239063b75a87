"""`mxemu compare`."""

from fractions import Fraction

import numpy as np
import pytest

import mxemu
from mxemu.analysis.compare import seeded_operands
from mxemu.units.architectures import ARCHITECTURES
from tests.cli.commands import refusal, report, run
from tests.matrices.samples import UNIT, written


def test_with_no_arguments_every_architecture_gets_a_row():
    shown = run("compare").splitlines()
    assert shown[2].split() == ["architecture", "GPU", "error", "bias", "median", "ulps", "differ"]
    assert [row.split()[0] for row in shown[4:15]] == list(ARCHITECTURES)
    rows = {row["arch"]: row for row in report("compare")["rows"]}
    assert rows["ampere"]["bias"] < -100 * abs(rows["cdna1"]["bias"])
    assert rows["cdna1"]["differs"] == 0 < rows["cdna2"]["differs"]


def test_the_figures_are_those_of_rational_arithmetic():
    first, row = report("compare", "--arch", "mi300x,h100", "--shape", "5x4x200", "--seed", 3)["rows"]
    a, b = (x.astype(np.float16) for x in seeded_operands(5, 4, 200, 3))
    rational = np.vectorize(lambda x: Fraction(float(x)))
    exact, d = rational(a) @ rational(b), mxemu.mfma(a, b, None, None, UNIT)
    errors = rational(d) - exact
    assert row["error"] == pytest.approx(float((errors**2).sum() / (exact**2).sum()) ** 0.5, rel=1e-6)
    assert row["bias"] == pytest.approx(float((errors * np.sign(exact)).sum() / abs(exact).sum()), rel=1e-6)
    assert (first["differs"], row["differs"]) == (0, np.mean(d != mxemu.mfma(a, b, None, "fp16", "mi300x")))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = seeded_operands(3, 2, 40, 0)
    for name, x in {"a": a, "b": b, "c": np.ones((3, 2))}.items():
        np.save(name, x)
        np.savetxt(f"{name}.csv", x, delimiter=",", header="a comment")
    np.savez("both", a=a, b=b)
    return a, b


def rows(*arguments):
    return report("compare", "--arch", "h100", *arguments)["rows"]


def test_a_users_matrices_give_the_same_rows_from_any_file(files):
    seeded = rows("--shape", "3x2x40")
    assert rows("a.npy", "b.csv") == rows("both.npz") == rows("a.csv", "both.npz:b") == seeded
    assert rows("a.npy", "b.npy", "c.csv") != seeded


def test_narrow_files_keep_their_format(files):
    for name, x in zip("ab", files, strict=True):
        np.save(f"{name}16", mxemu.cast(x, "bf16"))
        np.save(f"{name}-words", mxemu.to_bits(mxemu.cast(x, "bf16")))
    assert "--fmt bf16" in refusal("compare", "a16.npy", "b16.npy")
    expected = rows("a.npy", "b.npy", "--fmt", "bf16")
    assert rows("a16.npy", "b16.npy", "--fmt", "bf16") == expected
    assert rows("a-words.npy", "b-words.npy", "--fmt", "bf16", "--bits") == expected


def test_architectures_without_the_format_are_named():
    assert "No such instruction on volta, turing." in run("compare", "--fmt", "bf16", "--shape", "2x2x2")


def test_outputs_that_overflow_are_counted_apart(tmp_path):
    a, b = written(tmp_path / "a.csv", "1e9\n1.5\n"), written(tmp_path / "b.csv", "2.5\n")
    [row] = rows(a, b)
    assert (row["not_finite"], row["error"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.npy a.npy", "must agree on K"),
        ("a.npy b.npy a.npy", "does not broadcast"),
        ("a.npy absent.npy", "absent.npy: No such file"),
        ("a.npy", "no array named 'a'"),
        ("a.npy b.npy --seed 1", "give two or three files"),
        ("--arch mi301", "unknown GPU 'mi301'"),
        ("--arch mi300x --fmt e4m3", "e4m3fnuz"),
        ("--fmt fp17", "unknown format 'fp17'"),
        ("--shape 4x4", "MxNxK"),
        ("--shape 0x4x4", "nothing to compare"),
        ("--shape 9999999x9999999x1", "GiB"),
    ],
)
def test_bad_input_gets_one_message(files, arguments, message):
    assert message in refusal("compare", *arguments.split())
