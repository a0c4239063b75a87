"""A study's results as a CSV file, and as one HTML page that needs no other file."""

import base64
import csv
import html
import io
import json
from typing import Any

import mxemu
from mxemu.studies.study import Row, Study

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; }
main { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
p { max-width: 48rem; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.15rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left; white-space: pre-wrap; }
td.number { text-align: right; }
summary { cursor: pointer; }
"""


def printable(text: str) -> str:
    """Text on one line, with control characters and undecodable bytes written as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """A cell for people to read. The CSV file has every digit."""
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def as_csv(rows: list[Row]) -> str:
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return stream.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def as_html(study: Study[Any], rows: list[Row], figure: bytes) -> str:
    caption, summary = study.summary(rows)
    settings = [
        {"setting": name, "value": value if isinstance(value, str) else json.dumps(value)}
        for name, value in study.settings().items()
        if name != "targets"
    ]
    units = [{"arch": arch, "fmt": fmt, "unit": str(unit)} for arch, fmt, unit in study.targets]
    title = html.escape(study.heading)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body><main>
<h1>{title}</h1>
<p>{html.escape(study.method)}</p>
<p>Computed on a CPU with the models of mxemu {mxemu.__version__}. Nothing here was measured on a GPU.</p>
<img alt="Plots of the results below" src="data:image/png;base64,{base64.b64encode(figure).decode()}">
<h2>Summary</h2>
<p>{html.escape(printable(caption))}</p>
{_table(summary)}
<h2>Settings</h2>
{_table(settings)}
<h2>Units</h2>
{_table(units)}
{"".join(f"<p>{html.escape(printable(remark))}</p>" for remark in study.remarks())}
<h2>Results</h2>
<details><summary>All {len(rows)} rows</summary>
{_table(rows)}
</details>
</main></body>
</html>
"""


def _table(rows: list[Row]) -> str:
    head = "".join(f"<th>{html.escape(name)}</th>" for name in rows[0])
    body = "\n".join(f"<tr>{''.join(map(_cell, row.values()))}</tr>" for row in rows)
    return f"<div><table>\n<tr>{head}</tr>\n{body}\n</table></div>"


def _cell(value: object) -> str:
    tag = "<td>" if isinstance(value, str) else '<td class="number">'
    return f"{tag}{html.escape(shown(value))}</td>"
