import base64
import csv
import json
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

import mxemu
from mxemu.studies.plots import LOOKS, as_png, draw
from mxemu.studies.study import Panel
from mxemu.units.architectures import ARCHITECTURES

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
    assert "Skipped: volta has no instruction for bf16" in result.stderr
    assert [target[:2] for target in units_in(folder)] == [
        ("volta", "fp16"),
        ("ampere", "fp16"),
        ("ampere", "bf16"),
    ]
    assert all(target[2].startswith("wmma") for target in units_in(folder))


def test_a_gpu_with_none_of_the_formats_is_skipped_too(study, folder):
    result = study(SMALL, "--arch", "v100,h100", "--fmt", "bf16")
    assert "Skipped: volta has no instruction for bf16" in result.stderr
    assert [target[:2] for target in units_in(folder)] == [("hopper", "bf16")]


def test_a_unit_file_brings_its_own_format(study, folder, tmp_path):
    mxemu.unit("mi300x", "fp8").save(tmp_path / "mine.json")
    study(SMALL, "--arch", tmp_path / "mine.json", "--arch", "h100")
    assert [target[1] for target in units_in(folder)] == ["fp8", "fp8"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nonesuch", "No such command"),
        ("solver --arch h1000", "unknown GPU 'h1000'"),
        ("solver --arch gone.json", "gone.json: No such file"),
        ("solver --fmt fp17", "unknown format"),
        ("solver --arch v100,t4 --fmt bf16", "volta has no instruction for bf16"),
        ("solver --arch mi300x --fmt e4m3", "e4m3fnuz"),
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


def test_every_architecture_has_its_own_colour_and_marker():
    assert LOOKS.keys() >= ARCHITECTURES.keys()
    assert (
        len({look.colour for look in LOOKS.values()})
        == len({look.marker for look in LOOKS.values()})
        == len(LOOKS)
    )


def test_curves_that_coincide_all_show():
    rows = [{"arch": arch, "x": x, "y": x} for arch in LOOKS for x in (1, 10, 100)]
    canvas = FigureCanvasAgg(draw("", [[Panel("", rows, "x", "y", "x", "y")]]))
    canvas.draw()
    left, bottom, right, top = map(int, canvas.figure.axes[0].bbox.extents)
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3][bottom:top, left:right] / 255
    for arch, look in LOOKS.items():
        assert (abs(pixels - to_rgb(look.colour)).max(axis=-1) < 0.01).sum() > 30, arch


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [(0, 0), (np.nan, np.inf), (1e-300, -np.inf), (-1,)])
def test_any_values_can_be_drawn(values):
    rows = [{"arch": "hopper", "x": x, "y": y} for x, y in enumerate(values, 1)]
    panels = [Panel("", rows, "x", "y", "x", scale, y_scale=scale) for scale in ("log", "symlog")]
    assert as_png("", [panels]).startswith(b"\x89PNG")
