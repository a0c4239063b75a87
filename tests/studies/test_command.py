import base64
import csv
import json
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import mxemu

SMALL = "stencil --stencil star --size 4 --iterations 2"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def units_in(folder):
    targets = json.loads((folder / "settings.json").read_text())["settings"]["targets"]
    return [(target["arch"], target["fmt"], target["unit"]["instruction"]) for target in targets]


def test_the_report_holds_its_own_figure(study, folder, figures):
    report = json.loads(study(SMALL, "--arch", "NVIDIA H100", "--fmt", "half", "--json").stdout)
    assert report["files"]["results"] == str(folder / "results.csv")
    assert [row["arch"] for row in report["summary"]] == ["hopper", "IEEE fp32"]
    figure = base64.b64encode((folder / "figure.png").read_bytes()).decode()
    assert Page(folder / "report.html").links == [f"data:image/png;base64,{figure}"]
    assert (folder / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(report["files"]["figure_svg"]).getroot().tag.endswith("svg")


@pytest.mark.slow
def test_a_file_name_stays_text_everywhere(study, folder, figures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=1+1,"<script>[red]\x1b\n$\\x{$.json'
    mxemu.unit("h100", "fp16").replace(align_bits=16).save(name)
    result = study(SMALL, "--arch", name)
    escaped = name.replace("\x1b\n", "\\x1b\\n")
    assert escaped in result.stdout
    page = Page(folder / "report.html")
    assert escaped in page.text
    assert "script" not in page.tags
    with open(folder / "results.csv", newline="") as stream:
        assert next(csv.DictReader(stream))["arch"] == f"'{escaped}"


def test_a_missing_pair_is_skipped_with_a_note(study, folder):
    result = study(SMALL, "--arch", "v100,a100", "--fmt", "fp16", "--fmt", "bf16", "--instruction", "wmma")
    assert "volta" in result.stderr and "bf16" in result.stderr
    assert [target[:2] for target in units_in(folder)] == [
        ("volta", "fp16"),
        ("ampere", "fp16"),
        ("ampere", "bf16"),
    ]
    assert all(target[2].startswith("wmma") for target in units_in(folder))


def test_a_gpu_with_none_of_the_formats_is_skipped_too(study, folder):
    result = study(SMALL, "--arch", "v100,h100", "--fmt", "bf16")
    assert "volta" in result.stderr and "bf16" in result.stderr
    assert [target[:2] for target in units_in(folder)] == [("hopper", "bf16")]


def test_a_unit_file_brings_its_own_format(study, folder, tmp_path):
    mxemu.unit("mi300x", "fp8").save(tmp_path / "mine.json")
    study(SMALL, "--arch", tmp_path / "mine.json", "--arch", "h100")
    assert [target[1] for target in units_in(folder)] == ["fp8", "fp8"]


def test_default_pairs_that_do_not_exist_are_named(study):
    (skipped,) = json.loads(study(SMALL, "--arch", "v100,h100", "--json").stdout)["skipped"]
    assert all(word in skipped for word in ("tf32", "bf16", "volta")) and "hopper" not in skipped


QUICK = {
    "accumulation": "accumulation --max-k 40 --distribution normal",
    "multiword": "multiword --max-k 18 --words 2",
    "solver": "solver --size 12 --block 4 --trials 1 --max-condition 10",
    "stencil": SMALL,
}


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--arch rdna3,rdna4,avx512-bf16,ieee --fmt bf16", 4),
        pytest.param("--arch cdna4,ieee --fmt e2m1,e3m2", 4, marks=pytest.mark.slow),
        pytest.param("--arch tree.json,mixed.json", 2, marks=pytest.mark.slow),
    ],
)
def test_every_study_runs_on_every_kind_of_unit(study, folder, tmp_path, monkeypatch, name, options, count):
    monkeypatch.chdir(tmp_path)
    three = mxemu.unit("h100", "fp16").replace(step=3)
    three.with_datapath(str(three.datapath)).save("tree.json")
    mxemu.unit("h100", ("e4m3", "e5m2")).save("mixed.json")
    summary = json.loads(study(f"{QUICK[name]} {options} --json").stdout)["summary"]
    assert len({(row["arch"], row["fmt"]) for row in summary if row["arch"] != "IEEE fp32"}) == count


@pytest.mark.parametrize("name", ["accumulation", "solver", "stencil"])
def test_a_narrow_accumulator_is_used_and_named(study, folder, tmp_path, name):
    words = f"{QUICK[name]} --arch rdna4 --fmt bf16"
    study(words, output=tmp_path / "wide")
    study(words, "--acc", "bf16")
    assert units_in(folder) == [("rdna4", "bf16", "v_wmma_bf16_16x16x16_bf16")]
    assert "bf16 accumulators" in Page(folder / "report.html").text
    narrow, wide = ((path / "results.csv").read_text() for path in (folder, tmp_path / "wide"))
    assert narrow.replace("v_wmma_bf16", "v_wmma_f32") != wide


@pytest.mark.parametrize("name", QUICK)
def test_the_output_fits_80_columns(study, tmp_path, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    result = study(QUICK[name], "--arch", "rtx5090,v100", "--fmt", "fp8", output="out")
    assert max(map(len, result.output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nonesuch", "No such command"),
        ("solver --arch h1000", "unknown GPU 'h1000'"),
        ("solver --arch gone.json", "gone.json: No such file"),
        ("solver --fmt fp17", "unknown format"),
        ("solver --arch v100,t4 --fmt bf16", "volta has no instruction for bf16"),
        ("solver --arch mi300x --fmt e4m3", "e4m3fnuz"),
        ("solver --acc bf16", "rdna3, rdna4, ieee"),
        ("solver --acc fp17", "fp17"),
        ("solver --arch h100 --instruction sparse", "dense"),
        ("accumulation --arch h100 --fmt int8", "floating-point"),
        ("multiword --arch h100 --fmt uint8", "signed"),
        ("multiword --arch rdna3 --fmt bf16 --acc bf16", "fp32 or int32"),
        ("solver --size 16", "smaller --block"),
        ("solver --seed -1", "not in the range"),
        ("accumulation --max-k 1e9", "not in the range"),
        ("accumulation --max-k 1.5e0", "not a valid integer"),
        ("accumulation --distribution normal,cauchy", "'cauchy' is not one of"),
        ("accumulation --arch h100 --promote-every 48", "a multiple of K = 32"),
        ("multiword --arch h100 --promote-every 48", "a multiple of K = 32"),
        ("multiword --fmt fp16 --words 5", "from 1 to 4"),
        ("multiword --paper --fmt bf16 --words 4", "1, 2 and 3 words"),
        ("multiword --paper --seed 1", "takes no seed"),
    ],
)
def test_bad_usage_is_one_message_and_no_folder(study, folder, words, message):
    assert message in study(words, status=2).stderr
    assert not folder.exists()


def test_a_folder_cannot_be_a_file_or_lie_in_one(study, folder):
    folder.write_text("mine")
    assert "is a file" in study(SMALL, status=2).stderr
    assert "cannot write" in study(SMALL, status=2, output=folder / "inside").stderr


def test_a_missing_extra_is_named_before_any_work(study, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "'plot' extra" in study(SMALL, status=2).stderr
    assert not folder.exists()
