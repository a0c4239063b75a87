"""Draws a grid of panels. An architecture has the same colour and marker in every figure."""

import io
import math
import warnings
from collections import defaultdict
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from mxemu.formats import Array
from mxemu.studies.report import printable
from mxemu.studies.study import Panel
from mxemu.studies.targets import BASELINE
from mxemu.units.architectures import ARCHITECTURES


class Look(NamedTuple):
    colour: str
    marker: str


# AMD in warm colours and NVIDIA in cool ones.
LOOKS = {
    "cdna1": Look("#e8b000", "v"),
    "cdna2": Look("#f07818", "^"),
    "cdna3": Look("#c81e32", "o"),
    "cdna4": Look("#ee82c3", "<"),
    "rdna3": Look("#a0522d", "d"),
    "rdna4": Look("#7a1030", "H"),
    "volta": Look("#8fc43c", "P"),
    "turing": Look("#6b7a28", "p"),
    "ampere": Look("#14854b", "D"),
    "ada": Look("#3cc3d7", "X"),
    "hopper": Look("#1e5ac8", "s"),
    "blackwell": Look("#8246b4", "h"),
    "rtx-blackwell": Look("#28285f", ">"),
    BASELINE: Look("#000000", "*"),
}
_UNIT_FILE_LOOKS = [Look("#7f7f7f", "d"), Look("#8c564b", "H"), Look("#b9a98c", "8"), Look("#46646e", "o")]
_DASHES = ("-", "--", ":", "-.")
_STYLE = {"font.size": 10, "axes.titlesize": 10.5, "axes.grid": True, "grid.color": "#e6e6e6"}
_PANEL_INCHES = (3.9, 2.7)
_MARKERS_PER_CURVE = 2
_NOTE = "Curves that coincide take turns on top. Log axes leave out zeros, and signed ones are linear near 0."


def as_png(title: str, grid: list[list[Panel]]) -> bytes:
    stream = io.BytesIO()
    # The default style, so that no matplotlibrc changes the bytes.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(title, grid).savefig(stream, format="png", dpi=110, metadata={"Software": None})
    return stream.getvalue()


def draw(title: str, grid: list[list[Panel]]) -> Figure:
    panels = [panel for row in grid for panel in row]
    archs = dict.fromkeys(row["arch"] for panel in panels for row in panel.rows)
    spare = cycle(_UNIT_FILE_LOOKS)
    looks = {arch: look for arch, look in LOOKS.items() if arch in archs}
    looks |= {arch: next(spare) for arch in archs if arch not in LOOKS}
    variants = dict.fromkeys(panel.variant(row) for panel in panels for row in panel.rows)
    dashes = dict(zip(filter(None, variants), cycle(_DASHES)))

    across = max(map(len, grid))
    size = (max(_PANEL_INCHES[0] * across, 5.5) + 2.3, max(_PANEL_INCHES[1] * len(grid), 3.6) + 0.7)
    figure = Figure(size, layout="constrained")
    for down, row in enumerate(grid):
        first: dict[str, Axes] = {}
        for index, panel in enumerate(row):
            # Neighbours that plot the same quantity share its axis.
            place = (len(grid), across, down * across + index + 1)
            axes = figure.add_subplot(*place, sharey=first.get(panel.y_label))
            first.setdefault(panel.y_label, axes)
            values = [r[other.y] for other in row if other.y_label == panel.y_label for r in other.rows]
            if panel.x_scale == "names":
                _draw_by_name(axes, panel, looks)
                continue
            _set_scales(axes, panel, np.array(values, float))
            _draw_panel(axes, panel, looks, dashes)
    figure.suptitle(title, fontsize=14)
    if any(panel.x_scale != "names" for panel in panels):
        figure.supxlabel(_NOTE, fontsize=9, color="#555555")
    _add_legend(figure, looks, dashes)
    return figure


def _draw_panel(axes: Axes, panel: Panel, looks: dict[str, Look], dashes: dict[str, Any]) -> None:
    curves = _curves(panel, list(looks))
    segments = []
    for rank, ((arch, variant), (x, y)) in enumerate(curves.items()):
        (colour, marker), dash = looks[arch], dashes.get(variant, "-")
        drawn = np.isfinite(y) & ((y > 0) | (axes.get_yscale() != "log"))
        joined = np.pad(drawn[:-1] & drawn[1:], 1)
        lone = drawn & ~joined[:-1] & ~joined[1:]
        points = np.column_stack([x, y])
        for end in np.flatnonzero(joined).tolist():
            # The stack of curves flips and rotates along x, so that those that coincide take turns on top.
            height = (-1) ** end * ((rank + end - end % 2) % len(curves))
            segments.append((height, points[end - 1 : end + 1], colour, dash))
        axes.update_datalim(points[drawn])
        marks: dict[str, Any] = {"color": colour, "marker": marker, "linestyle": "", "zorder": 3}
        places = _marker_places(axes, x, np.where(drawn & ~lone, y, np.nan), rank, len(curves))
        axes.plot(*places, markersize=6, markerfacecolor=colour if dash == "-" else "white", **marks)
        # A point that no line reaches has no place to shift its marker to, so these nest.
        axes.plot(*points[lone].T, markersize=15 - 11 * rank / len(curves), markerfacecolor="none", **marks)
    if segments:
        _, ends, colours, styles = zip(*sorted(segments, key=lambda segment: segment[0]), strict=True)
        lines = LineCollection(ends, colors=colours, linestyles=list(styles), linewidths=1.8, zorder=2)
        axes.add_collection(lines, autolim=False)
    axes.set_title(printable(panel.title), parse_math=False)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)


def _draw_by_name(axes: Axes, panel: Panel, looks: dict[str, Look]) -> None:
    """A group of bars for each name, each with its value."""
    names = list(dict.fromkeys(row[panel.x] for row in panel.rows))
    width = 0.8 / len(looks)
    for place, name in enumerate(names):
        rows = [row for row in panel.rows if row[panel.x] == name]
        bars = axes.bar(
            place + width * (np.arange(len(rows)) - (len(rows) - 1) / 2),
            np.nan_to_num([row[panel.y] for row in rows], posinf=0),
            width,
            color=[looks[row["arch"]].colour for row in rows],
        )
        axes.bar_label(bars, [f"{row[panel.y]:.3g}" for row in rows], padding=2, rotation=90, fontsize=8)
    axes.set_xticks(range(len(names)), names)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, axisbelow=True, ymargin=0.15)
    axes.grid(False, axis="x")


def _curves(panel: Panel, archs: list[str]) -> dict[tuple[str, str], tuple[Array, Array]]:
    samples: dict[tuple[str, str], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(panel.rows, key=lambda row: (archs.index(row["arch"]), row[panel.x])):
        samples[row["arch"], panel.variant(row)][row[panel.x]].append(row[panel.y])
    return {
        key: (np.array(list(by_x), float), np.array([np.median(ys) for ys in by_x.values()]))
        for key, by_x in samples.items()
    }


def _set_scales(axes: Axes, panel: Panel, values: Array) -> None:
    axes.set_xscale(panel.x_scale)
    if panel.x_scale == "linear":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not sizes.size:
        axes.set_ylim(-0.05, 1.05)
        return
    if panel.y_scale == "linear":
        axes.update_datalim([(0, 0)], updatex=False)
        return
    if panel.y_scale == "log":
        axes.set_yscale("log")
        return
    # Logarithmic on both sides of zero, over three ticks each.
    top = math.floor(math.log10(3 * sizes.max()))
    stride = min(max(math.ceil((top - math.log10(np.quantile(sizes, 0.2))) / 3), 1), 3)
    ticks = [10.0 ** (top - stride * step) for step in range(3)]
    axes.set_yscale("symlog", linthresh=ticks[-1], linscale=stride)
    axes.set_yticks([*(-tick for tick in ticks), 0, *reversed(ticks)])
    finite = values[np.isfinite(values)]
    axes.set_ylim(min(3 * finite.min(), -ticks[-1] / 3), max(3 * finite.max(), ticks[-1] / 3))
    axes.yaxis.set_minor_locator(NullLocator())


def _marker_places(axes: Axes, x: Array, y: Array, rank: int, curves: int) -> tuple[Array, Array]:
    """Places that the panel's other curves leave free: measured points, if there are enough to share."""
    drawn = np.flatnonzero(np.isfinite(y))
    if not len(drawn) or len(drawn) >= 2 * curves:
        own = drawn[rank::curves]
        return x[own], y[own]
    to_x, to_y = axes.xaxis.get_transform(), axes.yaxis.get_transform()
    along = to_x.transform(x)
    fractions = (np.arange(_MARKERS_PER_CURVE) + (rank + 0.5) / curves) / _MARKERS_PER_CURVE
    places = along[drawn[0]] + fractions * np.ptp(along[drawn])
    heights = np.interp(places, along, to_y.transform(y))
    return to_x.inverted().transform(places), to_y.inverted().transform(heights)


def _add_legend(figure: Figure, looks: dict[str, Look], dashes: dict[str, Any]) -> None:
    entries = [(_legend_name(arch), Line2D([], [], color=c, marker=m)) for arch, (c, m) in looks.items()]
    if len(dashes) > 1:
        entries += [(name, Line2D([], [], color="#666666", linestyle=dash)) for name, dash in dashes.items()]
    names, lines = zip(*entries, strict=True)
    legend = figure.legend(lines, names, loc="outside right center", frameon=False, handlelength=2.6)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _legend_name(arch: str) -> str:
    if arch in ARCHITECTURES:
        return f"{arch} ({ARCHITECTURES[arch].products[0]})"
    name = printable(arch)
    return name if len(name) <= 24 else f"...{name[-21:]}"
