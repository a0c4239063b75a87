"""Which character separates a text matrix's cells, and which is its decimal mark."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mxemu.matrices.options import SETTLE_DECIMAL, Options
from mxemu.matrices.text import PADDING, Line, fault, quoted
from mxemu.matrices.words import looks_numeric

# What stands around a row that was written as code.
_FRAME = re.compile(r"^\s*(\w+\s*=\s*)?[\[{]+|[\]}]+[,;]?$")
# Spaces separate, except within quotes and in 1 000, which is kept whole so that it is refused.
_SPACED = re.compile(r'"[^"]*"(?!\S)|[+-]?[1-9]\d{0,2}(?:[\xa0\u2009\u202f]\d{3}| 0\d\d)\b\S*|\S+')
_MARKED = re.compile(r"[+-]?\d*([,.])\d+([eE][+-]?\d+)?")
_SPACED_NUMBER = re.compile(r"(?!0\d\d)([^,]*|[+-]?\d+,\d+([eE][+-]?\d+)?)")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


def split_cells(text: str, separator: str | None) -> list[str]:
    """A row's cells without quotes, padding or empty ones at the end. None separates by white space."""
    text = _bare(text)
    is_plain = separator or (text.isascii() and '"' not in text and not re.search(r" 0\d\d", text))
    cells = text.split(separator) if is_plain else _SPACED.findall(text)
    if separator and '"' in text:
        with suppress(csv.Error):
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
    cells = [cell.strip(PADDING + "'\"") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells or [""]


def _bare(text: str) -> str:
    return (_FRAME.sub("", text) if "[" in text or "]" in text else text).rstrip(";")


def find_dialect(path: Path, sample: Sequence[Line], options: Options) -> tuple[str | None, str]:
    """The separator and the decimal mark, from rows of mostly numbers: titles can hold any character."""
    rows = [line for line in sample if _is_numeric(line.text)] or sample[-1:]
    if any(";" in _bare(line.text) for line in rows if "[" in line.text):
        raise fault(path, rows[0].number, "a matrix written as code; put each row on its own line")
    above = [line.text for line in sample if line < rows[0]]
    separator = _separator(path, rows, options.decimal or ("." if options.bits else None), above)
    if options.decimal:
        return separator, options.decimal
    marked: dict[str, list[tuple[int, str]]] = {",": [], ".": []}
    for line in rows:
        for match in filter(None, map(_MARKED.fullmatch, split_cells(line.text, separator))):
            marked[match[1]].append((line.number, match[0]))
    if marked[","] and marked["."]:
        (number, comma), (_, point) = marked[","][0], marked["."][0]
        cause = f"{quoted(comma)} has a comma and {quoted(point)} a point"
        raise fault(path, number, f"{cause}; use one decimal mark, and no thousands separators")
    # Where cells end in semicolons it is the point that usually marks thousands.
    doubtful = marked["." if separator == ";" else ","]
    if doubtful and all(_GROUPED.fullmatch(cell) for _, cell in doubtful):
        cause = f"the mark in {quoted(doubtful[0][1])} could be for decimals or thousands"
        raise fault(path, doubtful[0][0], f"{cause}; remove thousands separators, or {SETTLE_DECIMAL}")
    return separator, "," if marked[","] else "."


def _is_numeric(text: str) -> bool:
    words = re.findall(r"[^\s,;|\"'\[\]]+", text)
    return 2 * sum(map(looks_numeric, words)) > len(words)


def _separator(path: Path, rows: Sequence[Line], decimal: str | None, above: list[str]) -> str | None:
    texts = [re.sub('"[^"]*"', "0", _bare(line.text)) for line in rows]
    whole = "\n".join(texts)
    if found := next((separator for separator in ";|" if separator in whole), None):
        return found
    if re.search(r"\t *[^\s]", whole) and not re.search(r",[ \t]", whole):
        # Tabs only align columns where spaces separate some, or where they only indent.
        aligning = re.search(r"[\d.] +[+-]?\.?\d(?!\d\d\b)", whole) and "," not in whole
        return None if aligning or not any("\t" in text.strip() for text in texts + above[-1:]) else "\t"
    if "," not in whole:
        return None
    if decimal:
        return "," if decimal == "." or any('"' in line.text for line in rows) else None
    if not all(map(_SPACED_NUMBER.fullmatch, whole.split())):
        return ","
    if any(len(text.split()) > 1 for text in texts):
        return None
    # In a .csv file 1,5 is two integers, unless a row reads as 1,05 or -0,5 do, or the header has one name.
    odd = re.search(r",0\d|^ *-0,|,\d{5}|^[^,\n]+$", whole, re.MULTILINE) or (above and "," not in above[-1])
    if (odd or ".csv" not in path.name.lower()) and "." not in whole:
        line = next(line for line in rows if "," in line.text)
        raise fault(path, line.number, f"{quoted(line.text)} could be two numbers or one; {SETTLE_DECIMAL}")
    return ","
