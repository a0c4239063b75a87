"""Matrices in text: what the manual's grammar gives, or an error that names the line and the cause."""

import gzip

import numpy as np
import pytest

import mxemu
from mxemu.io.matrices.words import parse_words
from mxemu.kernels import float_mode
from mxemu.model.formats import FP16
from tests.io.samples import SAVINGS, written

pytestmark = pytest.mark.filterwarnings("error")

VALUES = [[1.5, -2.25, 1234.5], [0.125, 3.0, 2e-07]]
CLEAN = "1.5,-2.25,1234.5\n0.125,3,2e-07\n"
SPACED = CLEAN.replace(",", " ")
FORMS = {
    "tabs": CLEAN.replace(",", "\t"),
    "aligned columns": "  1.5000  -2.2500   1234.5\n  0.1250   3.0000  2.0E-07\n",
    "comma and space": CLEAN.replace(",", ", "),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": "1,5;-2,25;1234,5\n0,125;3;2,0E-07\n",
    "decimal commas and tabs": "1,5\t-2,25\t1234,5\n0,125\t3\t2e-07\n",
    "header": "x,y,z\n" + CLEAN,
    "header of hex letters": "a,b,c\n" + CLEAN,
    "header with units": "x.1,t=0.5,mass [kg]\n" + CLEAN,
    "header over a rule": "x1 x2 x3\n--- --- ---\n" + SPACED,
    "titles and header": "Weights of layer 3; May 2025,,\n,,\nMy results\nLayer 3\nk1,k2,k3\n" + CLEAN,
    "title without a digit": "Weights, rounded, then scaled, by rows\n" + CLEAN,
    "title over an empty row": "Weights,,\n,,\n" + CLEAN,
    "title that mentions Inf": "Rows with an Inf were dropped\n" + SPACED,
    "banner": "##########\n# Run 3\n##########\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "pandas": ",0,1,2\n0,1.5,-2.25,1234.5\n1,0.125,3.0,2e-07\n",
    "pandas with tabs": "\t0\t1\t2\n0\t1.5\t-2.25\t1234.5\n1\t0.125\t3.0\t2e-07\n",
    "pandas, filtered": ",0,1,2\n7,1.5,-2.25,1234.5\n3,0.125,3.0,2e-07\n",
    "pandas with any labels": ",0,1,2\nchr X,1.5,-2.25,1234.5\n007,0.125,3.0,2e-07\n",
    "R's write.csv": '"","V1","V2","V3"\n"1",1.5,-2.25,1234.5\n"2",0.125,3,2e-07\n',
    "R's write.table": '"V1" "V2" "V3"\n"1" 1.5 -2.25 1234.5\n"2" 0.125 3 2e-07\n',
    "named rows": "Layer 3\nname x y z\np 1.5 -2.25 1234.5\nq 0.125 3 2e-07\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing comments": CLEAN.replace("\n", "  # row 1, 2\n"),
    "Octave": "# Created by Octave 9\n# name: A\n# type: matrix\n# rows: 2\n" + SPACED,
    "Fortran": "+1.5D0 -2.25D0 1.2345D+03\n.125 3. 2D-7\n",
    "typeset minus": CLEAN.replace("-2", "\N{MINUS SIGN}2"),
    "hex-floats": "0x1.8p0,-0X1.2P+1,1234.5\n0x1p-3,3,2e-07\n",
}


@pytest.fixture
def load(tmp_path):
    return lambda content, *fmt, **options: mxemu.load_matrix(
        written(tmp_path / "m.csv", content), *fmt, **options
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values(load, form):
    assert load(gzip.compress(FORMS[form].encode("utf-16"))).tolist() == VALUES
    for saving in SAVINGS.values():
        assert load(saving(FORMS[form])).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,5\n-2,25\n", [[1, 5], [-2, 25]]),
        ("1,2,3\n4.5,5,6\n", [[1, 2, 3], [4.5, 5, 6]]),
        ("0,1,2\n", [[0, 1, 2]]),
        ("0.0,1.0\n2.0,3.0\n", [[0, 1], [2, 3]]),
        ("x,y\n0,1\n5,6\n", [[0, 1], [5, 6]]),
        ("id,x\n101,2\n205,4\n", [[101, 2], [205, 4]]),
        ("2 2\n1.5 2.5\n3.5 4.5\n", [[2, 2], [1.5, 2.5], [3.5, 4.5]]),
        ("38 40\n44 48\n", [[38, 40], [44, 48]]),
        ("1.500;2.250\n", [[1.5, 2.25]]),
        ("1,500;2\n" * 300 + "1,25;2\n", [[1.5, 2]] * 300 + [[1.25, 2]]),
        ("A =\n1 0.5 0.25\n2 0.1 0.2\n", [[1, 0.5, 0.25], [2, 0.1, 0.2]]),
        ('"Weights"\n"1.5","2"\n"3","4"\n', [[1.5, 2], [3, 4]]),
        ("x\n1\n2\n", [[1], [2]]),
        ("a1,a2\n15,22\n", [[15, 22]]),
        ("Na,Cl\n15,22\n", [[15, 22]]),
        ("1.5,2\n#### Index\n3,4\n", [[1.5, 2], [3, 4]]),
        ("#Why? see below\n### Results\n#TODO! later\n#nv = 2\n1.5,2\n", [[1.5, 2]]),
        ("# name: A\n# type: matrix\n 0 1\n 2 3\n", [[0, 1], [2, 3]]),
        ("5e-324 0e-999\n", [[5e-324, 0]]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_values_decide_nothing(load, text, values):
    assert load(text).tolist() == values


def test_spellings_of_inf_nan_and_zero(load):
    values = load("nan,NaN,-nan(ind)\ninf,+Infinity,1.#INF\n-Inf,-INF,-∞\n-0,-0.0,-0x0p0\n")
    assert np.isnan(values[0]).all() and values[1:3].tolist() == [[np.inf] * 3, [-np.inf] * 3]
    assert mxemu.to_bits(values[3]).tolist() == [1 << 63] * 3
    assert load("1,5;-1.#INF\n").tolist() == [[1.5, -np.inf]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("0x3c00 0XBE00", {}),
        ("a0,a1\n0x3c00,be00", {}),
        ("3C00,be00", {"bits": True}),
        ("a,b\n3c00,be00", {"bits": True}),
        ("3f800000 bfc00000", {"bits": True}),
        ("0011110000000000 1011111000000000", {"bits": True}),
    ],
)
def test_bit_patterns_come_back_in_their_format(load, text, options):
    values = load(text, "fp16", **options)
    assert (values.dtype, values.tolist()) == (np.float16, [[1, -1.5]])


@pytest.mark.parametrize(
    ("text", "option", "readings"),
    [
        ("0,1,2\n3,4,5\n", "header", {True: [[3, 4, 5]], False: [[0, 1, 2], [3, 4, 5]]}),
        ("Weights\n0,1,2\n7,8,9\n", "header", {True: [[7, 8, 9]], False: [[0, 1, 2], [7, 8, 9]]}),
        ("0\n2.5\n", "header", {True: [[2.5]], False: [[0], [2.5]]}),
        ("name,2020,2021\np,1,2\n", "header", {True: [[1, 2]], False: [[2020, 2021], [1, 2]]}),
        ("id,x\n1,2\n2,4\n", "labels", {True: [[2], [4]], False: [[1, 2], [2, 4]]}),
        ("t,x\n0,2.5\n1,4\n", "labels", {True: [[2.5], [4]], False: [[0, 2.5], [1, 4]]}),
        ("V1 V2\n1 5 6\n2 7 8\n", "labels", {True: [[5, 6], [7, 8]], False: [[1, 5, 6], [2, 7, 8]]}),
        ('"1" 5\n"2" 7\n', "labels", {True: [[5], [7]], False: [[1, 5], [2, 7]]}),
        ("1,500\t2\n", "decimal", {",": [[1.5, 2]]}),
        ("1,5 -2,25\n3 0,5\n", "decimal", {",": [[1.5, -2.25], [3, 0.5]]}),
        ('"1,5",2\n', "decimal", {",": [[1.5, 2]]}),
        ("40 00\n", "bits", {True: [[2, 0]], False: [[40, 0]]}),
        ("b8,c0\n38,40\n", "bits", {True: [[-1, -2], [1, 2]], False: [[38, 40]]}),
        ("b8,38\nc0,40\n", "bits", {True: [[-1, 1], [-2, 2]]}),
        ("x,y\nb8,38\nc0,40\n", "bits", {True: [[-1, 1], [-2, 2]], False: [[38], [40]]}),
        ("38,3c\n", "bits", {True: [[1, 1.5]]}),
        ("ba,bc\n", "bits", {True: [[-1.25, -1.5]]}),
        ("3e000000 40400000\n", "bits", {True: [[0.125, 3]], False: [[3, 40400000]]}),
        ("Layer 3\n1.5 2 3\n", "skip", {1: [[1.5, 2, 3]]}),
        ("2 3\n1.5 2 3\n4 5 6\n", "skip", {1: [[1.5, 2, 3], [4, 5, 6]]}),
        ("# a comment\n\nRun 3 a\nRun 4 b\n1.5 2\n", "skip", {4: [[1.5, 2]]}),
        ("x,2nd\n1.5,2\n", "skip", {1: [[1.5, 2]]}),
    ],
)
def test_what_is_open_needs_the_option_that_the_error_names(load, text, option, readings):
    with pytest.raises(ValueError, match=f"m.csv.*--{option}"):
        load(text, "e4m3")
    for choice, values in readings.items():
        assert load(text, "e4m3", **{option: choice}).astype(float).tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("# nothing\n", "no row of numbers"),
        ("x,y\n", "no row of numbers"),
        ("1.5,2\n3\n", "line 2: 1 entries, where line 1 has 2"),
        ("1.5,,2\n", "line 1: in column 2, the entry is empty"),
        ("1.5\t\t2\n", "line 1: in column 2, the entry is empty"),
        ("x,y,z\n1.5,2,\n3,4,\n", "line 2: in column 3, the entry is empty"),
        ("x\ty\n1\t\n3\t\n", "line 2: in column 2, the entry is empty"),
        ('x\n1.5\n""\n2.5\n', "line 3: a row of empty cells"),
        ("x,y\n,\n3,4\n", "line 2: a row of empty cells"),
        ("1.5,2\n3,4\n,\n", "line 3: a row of empty cells"),
        ("NA,NA\n1.5,2\n", "line 1: in column 1, 'NA' is not a number"),
        ("NA\n1.5,2\n", "line 1: in column 1, 'NA' is not a number"),
        ("NaN,oops\n1.5,2\n", "line 1: in column 2, 'oops' is not a number"),
        ("NA,NA\nx,y\n1.5,2\n", "line 1: in column 1, 'NA' is not a number"),
        ("x,y\nNA,1.5\nNA,2\n", "line 2: in column 1, 'NA' is not a number"),
        ("1.5,2\n#N/A,4\n5,6\n", "line 2: in column 1, '#N/A' is not a number"),
        ("1.5,#DIV/0!\n3,#NUM!\n", "line 1: in column 2, '#DIV/0!' is not a number"),
        ("#VALUE!\n1.5\n", "line 1: in column 1, '#VALUE!' is not a number"),
        ("#####\n1.5\n", "line 1: in column 1, '#####' is not a number"),
        ("1.5\n#####\n2.5\n", "line 2: in column 1, '#####' is not a number"),
        ("1.5,2\n#####\n", "line 2: 1 entries, where line 1 has 2: '#####'$"),
        ('1.5,2\n"#####",4\n', "line 2: in column 1, '#####' is not a number"),
        ("1.5 2\n##### nan\n", "line 2: in column 1, '#####' is not a number"),
        ("1.5,#####\n2.5,#####\n", "line 1: in column 2, '#####' is not a number"),
        ("***** *****\n1.0 2.0\n", r"line 1: in column 1, '\*{5}' is not a number"),
        ("Err:502,1\nErr:503,2\n", "line 1: in column 1, 'Err:502'"),
        ("TRUE,1.5\nFALSE,2.5\n", "line 1: in column 1, 'TRUE' .*--labels"),
        ("1.5,2\nx,y\n3,4\n", "line 2: in column 1, 'x' is not a number"),
        ("n,x\np,2\nq,oops\nr,4\n", "--skip"),
        ("\N{EN DASH}1.5,2\n", "line 1: in column 1, '\N{EN DASH}1.5' is not a number"),
        ("1,5\t2.5\n", "in column 2, '2.5' is not a number with ',' as its decimal mark"),
        ("1 000,5;2\n", "line 1: in column 1, '1 000,5' is not a number"),
        ("1\xa0234\n", "line 1: in column 1, .* no thousands separators"),
        ('"1,234.5",2.5\n', "no thousands separators"),
        ('"V1"\n"p" -2,5\n"q" 0,25\n', "line 1: in column 1, 'V1'"),
        ("1.5,1_000\n", "'1_000' is not a number"),
        ("1.5,2+3j\n", "is not a number"),
        ("1.5,1e999\n", "'1e999' is beyond the range of float64"),
        ("0,1e-999\n", "'1e-999' is beyond the range of float64"),
        ("1.5,0x1.00000000000001p0\n", "not exactly a float64"),
        ("0x3c00,0x4000\n", "bit patterns, which need their format"),
        ("```\n%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 0.5\n", "Matrix Market"),
    ],
)
def test_nothing_is_dropped_or_guessed(load, tmp_path, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(text)
    assert str(caught.value).startswith(str(tmp_path / "m.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "A: [[0.5]\n[2.5]\n",
        "[[1 2\n  3 4]\n [5 6\n  7 8]]\n",
        "tensor([[1.5, 2.],\n        [3., 4.]])\n",
        "tensor(1.),tensor(2.)\n3,4\n",
        "A = [\n1 2\n3 4\n];\n",
        "[1 2; 3 4]\n",
        "1 2 ... 3\n",
        "|0|1|\n|3|4|\n",
        "x | y\n--|--\n3 | 4\n",
    ],
)
def test_printed_arrays_code_and_markdown_get_advice(load, text):
    with pytest.raises(ValueError, match=r"save the array itself, with numpy\.save"):
        load(text)


@pytest.mark.parametrize("factor", ["Common scale factor is 1000", "   1.0e-04 *"])
@pytest.mark.parametrize("options", [{}, {"header": True}, {"skip": 3}])
def test_no_option_loses_a_common_factor(load, factor, options):
    with pytest.raises(ValueError, match=r"line 3: .* common factor .*save the array itself"):
        load(f"A =\n\n{factor}\n\n   1.5000   2.0000\n   3.0000   4.0000\n", **options)


def test_a_typeset_minus_counts_in_any_readers_field():
    assert parse_words(["\N{MINUS SIGN}0x1p0"], FP16, "hex")[0].tolist() == [0xBC00]


def test_a_fault_far_down_names_its_line(load):
    with pytest.raises(ValueError, match="line 3001: in column 2, 'x'"):
        load(f"1.5,0.{'0' * 400}\n" * 3000 + "1.5,x\n")


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("b8,c0\n38,40\n", {"bits": True, "header": True}, [[1, 2]]),
        ("0.5,2\n0.25,4\n", {"labels": True}, [[2], [4]]),
        ("Weights\n2024,2025\n0.5,1\n", {"header": True}, [[0.5, 1]]),
        (",2024,2025\n7,0.5,1\n", {"header": True}, [[0.5, 1]]),
        ("x,y\n0.5,1\n3,4\n", {"header": True}, [[0.5, 1], [3, 4]]),
        ('"V1" "V2"\n"1" 5 6\n"2" 7 8\n', {"header": True}, [[5, 6], [7, 8]]),
        ("1,2\n3,4\n5,6\n", {"skip": 2}, [[5, 6]]),
        ("1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
    ],
)
def test_an_option_is_obeyed(load, text, options, values):
    assert load(text, "e4m3", **options).astype(float).tolist() == values


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1.5,2\n", {"header": False}, "'x' is not a number"),
        ("p,1.5\nq,2\n", {"header": False, "labels": False}, "'p' is not a number"),
        ("38,40\n4.5,48\n", {"bits": True}, "'4.5' is no e4m3 word"),
        ("0x38\n", {"bits": False}, "'0x38' is not a number"),
        ("1.5;2\n", {"decimal": ","}, "'1.5' is not a number"),
        ("1,500;2\n", {"decimal": "."}, "'1,500' is not a number"),
        ("mass (kg)  time (s)\n1.5 2\n3 4\n", {"header": True}, "could be this line or line 1.*--skip"),
        ("1.5,2\n", {"header": True}, "no row of numbers is left"),
        ("1.5\n", {"labels": True}, "no column of numbers is left"),
        ("1.5\n", {"skip": 1}, "no row of numbers"),
        ("1.5\n", {"skip": -1}, "skip is a number of lines"),
        ("1.5\n", {"skip": True}, "skip is a number of lines"),
    ],
)
def test_an_option_that_the_file_contradicts_is_an_error(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, "e4m3", **options)


def test_the_processes_rounding_mode_changes_no_value(load):
    exchange, bits = float_mode._control()
    text = "0.1 0.3 123456789.3 1e-310 1e23 9007199254740993\n0x1p-1074 0.7 1D-1 .9 1e22 4.35\n"
    usual = mxemu.to_bits(load(text)).tolist()
    saved = exchange(-1, bits)
    try:
        altered = load(text)
    finally:
        exchange(0, saved)
    assert mxemu.to_bits(altered).tolist() == usual
