"""Which character separates a text matrix's fields, and which is its decimal mark."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mxemu.matrices.text import Line, fault, quoted, split_fields
from mxemu.matrices.words import FieldError

_BRACKETS = re.compile(r"^\s*(\w+\s*=\s*)?[\[{]+|[\]}]+[,;]?$")
_QUOTED = re.compile(r'"[^"]*"')
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.]\d{3})+")
_ONE_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_SETTLE = "name the decimal mark with --decimal . or --decimal , (in Python, decimal=)"


@dataclass(frozen=True)
class Dialect:
    separator: str | None
    """None stands for white space."""
    decimal: str

    @property
    def is_unmistakable(self) -> bool:
        """Whether the separator is one that prose does not use."""
        return self.separator in (";", "|", "\t")

    def fields(self, text: str) -> list[str]:
        return split_fields(_bare(text), self.separator)

    def with_points(self, fields: list[str]) -> list[str]:
        if self.decimal == ".":
            return fields
        for index, field in enumerate(fields):
            if "." in field and "x" not in field.lower():
                raise FieldError(
                    index, f"{quoted(field)} has a point, and the file's decimal mark is a comma"
                )
        return [field.replace(",", ".") for field in fields]


def _bare(text: str) -> str:
    """A row without the brackets and the final semicolon of a matrix written as code."""
    return (_BRACKETS.sub("", text) if "[" in text or "]" in text else text).rstrip(";")


def find_dialect(path: Path, sample: Sequence[Line], decimal: str | None) -> Dialect:
    """From the rows that hold mostly digits, since titles and headers can hold any character."""
    rows = [line for line in sample if _is_numeric(line.text)] or sample[-1:]
    if any(";" in _bare(line.text) for line in rows if "[" in line.text):
        raise fault(path, rows[0].number, "a matrix written as code; put each row on its own line")
    separator = _separator(path, rows, decimal, [line for line in sample if line < rows[0]])
    if decimal:
        return Dialect(separator, decimal)
    fields = [(line, field) for line in rows for field in split_fields(_bare(line.text), separator)]
    with_commas = [(line, field) for line, field in fields if re.search(r"\d,\d|^[+-]?,\d", field)]
    with_points = [(line, field) for line, field in fields if re.match(r"[^xX]*\d\.\d", field)]
    if with_commas and with_points:
        (line, field), point = with_commas[0], with_points[0][1]
        cause = f"{quoted(field)} has a comma and {quoted(point)} a point"
        raise fault(path, line.number, f"{cause}; use one decimal mark, and no thousands separators")
    # Where fields end in semicolons it is the point that usually marks thousands.
    doubtful = with_points if separator == ";" else with_commas
    if doubtful and all(_GROUPED.fullmatch(field) for _, field in doubtful):
        line, field = doubtful[0]
        cause = f"the mark in {quoted(field)} could be for decimals or thousands"
        raise fault(path, line.number, f"{cause}; remove thousands separators, or {_SETTLE}")
    return Dialect(separator, "," if with_commas else ".")


def _is_numeric(text: str) -> bool:
    return re.search(r"(^|[\s,;|\"\[])[+\N{MINUS SIGN}-]?[.,]?\d", text) is not None and not re.search(
        r"[g-hj-mors-wzG-HJ-MORS-WZ]", re.sub(r"^[^,;|\t]*[,;|\t]", "", text)
    )


def _separator(path: Path, rows: Sequence[Line], decimal: str | None, above: list[Line]) -> str | None:
    texts = [_QUOTED.sub("0", _bare(line.text)) for line in rows]
    for separator in ";|":
        if any(separator in text for text in texts):
            return separator
    has_commas = any("," in text for text in texts)
    if any("\t" in text.strip() for text in texts) and not any(re.search(r",\s", text) for text in texts):
        # Tabs that only align columns come in runs, or mixed with spaces.
        aligned = all(len(text.split()) == len(texts[0].split()) for text in texts) and any(
            "\t\t" in t or " " in t for t in texts
        )
        return None if aligned and not has_commas else "\t"
    if not has_commas:
        return "," if any('","' in line.text for line in rows) else None
    if decimal:
        return "," if decimal == "." or any('"' in line.text for line in rows) else None
    if not all(_ONE_COMMA.fullmatch(word) or "," not in word for text in texts for word in text.split()):
        return ","
    if any(len(text.split()) > 1 for text in texts):
        return None
    # In a .csv file 1,5 is two integers, unless a row reads as 1,05 or -0,5 do, or the header has one name.
    odd = any(re.search(r",0\d|^-0,|,\d{5}|^[^,]*$", text) for text in texts)
    doubtful = odd or path.suffix.lower() != ".csv" or (above and "," not in above[-1].text)
    if doubtful and not any("." in text for text in texts):
        line = next(line for line in rows if "," in line.text)
        raise fault(path, line.number, f"{quoted(line.text)} could be two numbers or one; {_SETTLE}")
    return ","
