"""Tables of text, which a terminal and a notebook lay out alike."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from mxemu.analysis.wording import wrapped

Row = tuple[str, ...]
_GAP = "  "


class Table(NamedTuple):
    title: str
    rows: Sequence[Row] = ()
    """The first is the header. A table without rows is a sentence."""
    listing: Sequence[str] = ()
    """Lines that have no columns."""

    def text(self, width: int) -> str:
        """Columns that do not fit follow in further blocks, each with the first column again."""
        blocks = ["\n".join(_lines(rows)) for rows in self._blocks(width)]
        listed = [wrapped(line, width, _GAP) for line in self.listing]
        return "\n".join([wrapped(self.title, width), *listed, *["\n\n".join(blocks)] * bool(blocks)])

    def html(self) -> str:
        style = "text-align:left;font-family:monospace;white-space:pre;padding:0 0.6em"
        rows = (
            "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in row)
            for row, tag in zip(self.rows, ["th", *["td"] * len(self.rows)], strict=False)
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        listed = escape("\n".join(self.listing))
        return (
            f"<p>{escape(self.title)}</p>"
            + f"<pre>{listed}</pre>" * bool(listed)
            + f"<table>{body}</table>" * bool(body)
        )

    def _blocks(self, width: int) -> Iterator[list[Row]]:
        block = [row[:1] for row in self.rows]
        for column in list(zip(*self.rows, strict=True))[1:]:
            wider = [(*row, cell) for row, cell in zip(block, column, strict=True)]
            if len(block[0]) > 1 and width_of(wider) > width:
                yield block
                wider = [(row[0], row[-1]) for row in wider]
            block = wider
        if block:
            yield block


def width_of(rows: Sequence[Row]) -> int:
    return sum(len(_GAP) + size for size in _sizes(rows))


def _sizes(rows: Sequence[Row]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _lines(rows: Sequence[Row]) -> Iterator[str]:
    sizes = _sizes(rows)
    return (_GAP + _GAP.join(map(str.ljust, row, sizes)).rstrip() for row in rows)
